"""Counts the calls that reach a cold shared disk, which holds the venv and Python. It needs the labs, and so root."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from measure import KIT, Missing, Row

sys.path.append(str(Path(__file__).parent.parent))

WORKERS = """
import time
from mpirun_kit.farm import Farm
with Farm(slots={slots}) as farm:
    list(farm.map(time.sleep, [3] * {slots}))
"""


def _calls(host, *command):
    """Of one host, in a job on n1 and n2 of a new lab. The command runs on n1."""
    from support.machines import SUPPORT, lab_on_disk

    folders = dict.fromkeys([sys.prefix, os.path.dirname(os.__file__)])
    with lab_on_disk("lustre", *(f"over={folder}" for folder in folders)) as lab:
        subprocess.run([SUPPORT / "disk-lab", "calls", lab.folder, "reset"], check=True)
        Path("cmds").write_text("true\n" * 16)
        words = [*lab.login, "sbatch", "--wait", "-N2", "--exclusive", "--wrap", shlex.join(command)]
        subprocess.run(words, check=True, timeout=200, stdout=subprocess.DEVNULL)
        return sum(line.split()[1] == host for line in Path(lab.folder, "calls").read_text().splitlines())


def cold_disk():
    if os.geteuid():
        raise Missing("it needs root, to make namespaces")
    what = "Calls that reach a cold shared disk"
    yield Row(what, "`mpirun-kit run`", "", _calls("n1", KIT, "run", "-n", "2", "true"), " calls", most=600)
    yield Row(what, "an agent", "", _calls("n2", KIT, "farm", "cmds"), " calls", most=400)
    few, many = (_calls("n2", sys.executable, "-c", WORKERS.format(slots=slots)) for slots in (2, 16))
    yield Row(what, "each further worker", "", (many - few) / 7, " calls", most=20)


BENCHMARKS = (cold_disk,)
