"""A Fortran forecast that fills two nodes of a job with a spare, and what can go wrong with a node."""

import os
import shutil
import signal
from pathlib import Path

import psutil
from support.machines import lines_of, until

STEPS = 40
PREPARE = """#!/bin/sh
echo "$MPIRUN_KIT_ATTEMPT,$MPIRUN_KIT_CAUSE,$MPIRUN_KIT_HOST" >> prepared
ls | sed -n 's/^restart\\.\\([0-9]*\\)\\.[01]$/\\1/p' | sort -n | uniq -d | tail -n 1 > start
test -s start
"""


def undisturbed():
    """The products, worked out here."""
    states = [1, 2]
    for step in range(1, STEPS + 1):
        states = [(state * 48271 + sum(states) + step) % 2147483647 for state in states]
    return states


def products():
    return [int(Path(f"product.{rank}").read_text()) for rank in (0, 1)]


def forecast(install, scheduler, launcher, options=""):
    """The lines of its card, and the command that follows them."""
    shutil.copy(install.compiled_fortran("restarting"), "model")
    Path("prepare").write_text(PREPARE)
    Path("prepare").chmod(0o755)
    Path("site.yaml").write_text(f"scheduler: {scheduler}\ncores: 8\n")
    card = install.cli("card", "--site=site.yaml", "--time=10m", "--spares=1", "-n2", "-t8").stdout
    policy = f"--relaunch 2 --prepare ./prepare --record launches.jsonl {options}"
    return card, f"{install.tool('mpirun-kit')} run --launcher {launcher} {policy} -n 2 -t 8 ./model {STEPS} > steps"


def wait_for_steps():
    until(lambda: "step 10" in lines_of("steps"), 90, lambda: str([log.read_text() for log in Path().glob("*log")]))


def submit_forecast(lab, install, launcher, options=""):
    """Return its Slurm job once it has made ten steps."""
    card, run = forecast(install, "slurm", launcher, options)
    _, *directives, export = card.replace("#SBATCH ", "").splitlines()
    job = lab.sbatch(install, f"{export}\n{run} && {install.tool('mpirun-kit')} run -n 16 true", *directives)
    wait_for_steps()
    return job


def freeze(lab, host, with_daemons):
    """Stop the processes of a node: all, or only those of the job. Return them."""
    namespace, frozen = os.stat(f"{lab.folder}/{host}/net").st_ino, []
    for process in psutil.process_iter():
        try:
            is_there = os.stat(f"/proc/{process.pid}/ns/net").st_ino == namespace
            if is_there and (with_daemons or "SLURM_JOB_ID" in process.environ()):
                process.send_signal(signal.SIGSTOP)
                frozen.append(process)
        except (OSError, psutil.Error):
            continue
    return frozen
