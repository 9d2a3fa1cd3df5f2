"""The commands ``run``, ``plan``, ``check``, ``card`` and ``info``."""

import argparse
import os

import mpirun_kit
from mpirun_kit.cli import common, launch_options
from mpirun_kit.cluster.libraries import mpi4py_library
from mpirun_kit.cluster.machine import Machine
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.cluster.site_files import known_sites
from mpirun_kit.errors import MpirunKitError, warn
from mpirun_kit.expr.commands import Target
from mpirun_kit.launch import api, resolve
from mpirun_kit.launch.plan import table
from mpirun_kit.launch.reporting import LINE_LOGGER
from mpirun_kit.observer import library
from mpirun_kit.placement.allocation import summary
from mpirun_kit.units import counted, shell_status, size_text

_PLAN_FIELDS = ("launcher", "site", "argv", "env", "files", "nodes", "cwd", "warnings")


def run(words: list[str]) -> int:
    parser = launch_options.parser_for("run", "Launch programs as one MPI world. The exit status is the launch's.")
    parser.add_argument("--timeout", metavar="T", help="stop it after T, and exit 124")
    parser.add_argument("--grace", metavar="T", help="when the kit stops it, from SIGTERM to SIGKILL (default: 5s)")
    parser.add_argument("-v", "--verbose", action="store_true", help="print the launcher's line before it runs")
    parser.add_argument("--usage", action="store_true", help="end with the time and memory that each program used")
    common.add_watch(parser)
    job, given, *_ = launch_options.parse(parser, words)
    if given.verbose:
        _print_launch_lines()
    watch = common.watch_from(given)
    return shell_status(api.run(job, timeout=given.timeout, grace=given.grace, watch=watch, usage=given.usage))


def _print_launch_lines() -> None:
    import logging

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("mpirun-kit: %(message)s"))
    logger = logging.getLogger(LINE_LOGGER)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


def _add_nodes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nodes", type=int, metavar="N", help="plan for N nodes (default: the job's, or as needed)")


def plan(words: list[str]) -> int:
    parser = launch_options.parser_for(
        "plan", "Show how programs would be launched, and why. It works on any machine, for any site."
    )
    _add_nodes(parser)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    runner, given, job, programs = launch_options.parse(parser, words, default="")
    planned = resolve.plan(runner, nodes=given.nodes)
    if job is not None:
        from mpirun_kit.table import sources
    if given.json:
        import json

        fields = {name: getattr(planned, name) for name in _PLAN_FIELDS}
        if job is not None:
            fields["table"] = {
                key: {"value": value, "from": origin} for key, value, origin in sources.sources(job, programs or {})
            }
        print(json.dumps(fields, indent=2))
    else:
        text = planned.explain() + (f"\n\n{sources.explain(job, programs or {})}" if job else "")
        print(text.encode(errors="backslashreplace").decode())
    return 0


def card(words: list[str]) -> int:
    parser = launch_options.parser_for(
        "card", "Print the header of a job script that fits the launch. Programs may be left out."
    )
    _add_nodes(parser)
    parser.add_argument("--time", metavar="T", help="the job's time limit, such as 30m or 01:30:00")
    parser.add_argument("--account", metavar="A", help="the account or project to charge")
    parser.add_argument("--queue", metavar="Q", help="the queue or partition")
    parser.add_argument("--qos", metavar="Q", help="the quality of service")
    parser.add_argument("--name", metavar="N", help="the job's name")
    parser.add_argument("--node-memory", metavar="SIZE", help="memory to ask for on each node, or all")
    nodes = parser.add_mutually_exclusive_group()
    nodes.add_argument("--exclusive", action="store_const", const=True, help="ask for whole nodes")
    nodes.add_argument("--shared", action="store_const", const=False, dest="exclusive", help="share nodes with others")
    parser.add_argument(
        "--directive",
        action="append",
        default=[],
        metavar="TEXT",
        help="a line of the card, as in --directive=--no-kill",
    )
    runner, given, job, _ = launch_options.parse(parser, words, default="program")
    names = "time", "account", "queue", "qos", "name", "exclusive", "node_memory"
    wishes = {"directives": given.directive, **{name: getattr(given, name) for name in names}}
    if job is None and given.time is None:
        parser.error("the following arguments are required: --time")
    planned = job.plan_offline(runner) if job and given.nodes is None else resolve.plan(runner, nodes=given.nodes)
    text = job.card_for(planned, **wishes) if job else planned.card(**wishes)
    for warning in planned.warnings:
        warn(warning)
    print(text, end="")
    return 0


def check(words: list[str]) -> int:
    from mpirun_kit.launch.check import run_check

    parser = launch_options.parser_for(
        "check", "Launch a probe in place of each program, which may be left out. Exit 1 on a problem."
    )
    parser.add_argument("--timeout", metavar="T", default="120", help="give up after T (default: 120)")
    job, given, *_ = launch_options.parse(parser, words, default=run_check.NO_PROGRAM, all_by_default=True)
    print(result := run_check.check(job, timeout=given.timeout))
    return 0 if result.ok else 1


def info(words: list[str]) -> int:
    parser = common.parser_for("info", "Show what was detected, and each plugin's score.")
    common.add_machine(parser)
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
    print(f"Observer:    {f'none: {why}' if (why := library.why_absent(os.environ, site.observe)) else library.PATH}")
    found = [(plugin.name, detection) for plugin, detection in machine.detections()]
    if batch := registry().call("batch_runner"):
        found.append((batch.name, batch.detect(machine.facts)))
    rows = [(name, f"{detection.score:3.0f}", detection.reason) for name, detection in found]
    rows += [(name, "  -", f"failed to load: {why}") for name, why in registry().broken.items()]
    print("\nPlugins, with score and reason", *table(rows), sep="\n")
    print("\nKnown sites:", ", ".join(known_sites(os.environ)))
    return 0
