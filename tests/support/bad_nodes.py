"""A Fortran forecast on two nodes of the Slurm lab with a spare, and what can go wrong with a node."""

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


def submit_forecast(lab, install, launcher, options=""):
    """Return its job once it has made ten steps."""
    shutil.copy(install.compiled_fortran("restarting"), "model")
    Path("prepare").write_text(PREPARE)
    Path("prepare").chmod(0o755)
    Path("site.yaml").write_text("scheduler: slurm\ncores: 8\n")
    card = install.cli("card", "--site=site.yaml", "--time=10m", "--spares=1", "-n2", "--ppn=1").stdout.splitlines()
    policy = f"--relaunch 2 --prepare ./prepare --record launches.jsonl {options}"
    run = f"{install.tool('mpirun-kit')} run --launcher {launcher} {policy} -n 2 --ppn 1 ./model {STEPS} > steps"
    directives = [line.removeprefix("#SBATCH ") for line in card if line.startswith("#SBATCH")]
    job = lab.sbatch(install, f"{card[-1]}\n{run}", *directives)
    until(lambda: "step 10" in lines_of("steps"), 90, lambda: Path(f"job.{job}.log").read_text())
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
