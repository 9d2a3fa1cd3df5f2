"""``info``."""

from __future__ import annotations

import os

import mpirun_kit
from mpirun_kit.cli import options
from mpirun_kit.errors import MpirunKitError
from mpirun_kit.expr.runner import Target
from mpirun_kit.launch.libraries import mpi4py_library
from mpirun_kit.launch.machine.choice import Machine
from mpirun_kit.launch.machine.hostlist import summary
from mpirun_kit.launch.planning.explain import table
from mpirun_kit.launch.registry import registry
from mpirun_kit.launch.sites.find import known_sites
from mpirun_kit.units import counted, size_text


def info(words: list[str]) -> int:
    parser = options.parser_for("info", "Show what was detected, and each plugin's score.")
    options.add_machine(parser)
    given = parser.parse_args(words)
    machine = Machine.find(Target(given.launcher, given.site), os.environ)
    site, hosts = machine.site, machine.job.hosts
    try:
        choice = machine.choose()
        launcher = f"{choice.launcher.name} ({choice.why}){f'; not usable here: {choice.absent}' * bool(choice.absent)}"
    except MpirunKitError as error:
        launcher = f"none ({str(error).splitlines()[0]})"
    size = f"{counted(len(hosts), 'node')} ({summary(host.name for host in hosts)}), "
    size += counted(sum(host.cpus for host in hosts), "CPU")
    if (cores := sum(host.core_count for host in hosts)) < sum(host.cpus for host in hosts):
        size += f" on {counted(cores, 'core')}"
    print(f"mpirun_kit {mpirun_kit.__version__}")
    print(f"Site:        {site.name or 'none'} ({machine.why_site}){f', from {site.file}' * bool(site.file)}")
    size += f", {counted(sum(host.gpus or 0 for host in hosts), 'GPU')}"
    if all(host.memory for host in hosts):
        size += f", {size_text(sum(host.memory or 0 for host in hosts))} of memory"
    print(f"Allocation:  {machine.job.source}: {size}")
    if machine.job.assumed:
        print(f"Assumed:     {machine.job.assumed}")
    print(f"Launcher:    {launcher}")
    print(f"mpi4py uses: {mpi4py_library() or 'no MPI library'}")
    found = [(plugin.name, detection) for plugin, detection in machine.detections()]
    if batch := registry().call("batch_runner"):
        found.append((batch.name, batch.detect(machine.facts)))
    rows = [(name, f"{detection.score:3.0f}", detection.reason) for name, detection in found]
    rows += [(name, "  -", f"failed to load: {why}") for name, why in registry().broken.items()]
    print("\nPlugins, with score and reason", *table(rows), sep="\n")
    print("\nKnown sites:", ", ".join(known_sites(os.environ)))
    return 0
