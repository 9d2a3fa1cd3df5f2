"""The emulated machine: 2 NUMA domains of 4 cores with 2 hardware threads each, 4 GPU device files, and real cgroups.

It is slow, so its tests run only with MPIRUN_KIT_TEST_HARDWARE set, and best with nothing else going on.
"""

import os
import shutil
import subprocess
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.machines import SUPPORT, Lab, execute, needs, needs_root

CORES_IN_A_DOMAIN = 4
NUMBERINGS = ("apart", "adjacent")
_WANTED = bool(os.environ.get("MPIRUN_KIT_TEST_HARDWARE"))  # read now, since each test clears our variables


def on(numbering):
    """Marks a test that does not depend on the numbering of CPUs, and so runs under one alone."""
    return pytest.mark.parametrize("machine", [numbering], indirect=True)


def essential(*values):
    """A setting of a test that CI runs."""
    return pytest.param(*values, marks=pytest.mark.essential)


def script(install, text):
    """Bash text that runs Python text."""
    return f"{install.python} - <<'END'\n{textwrap.dedent(text)}\nEND"


@dataclass(frozen=True)
class Report:
    """What one rank or task could really use, from a line that ``hardware_probe.c`` printed."""

    label: str
    rank: int
    host: str
    threads: int
    cpus: frozenset
    cores: frozenset
    named_gpus: tuple
    open_gpus: tuple
    megabytes: int
    places: str

    @property
    def gpus(self):
        """The devices that a program would really get."""
        return {self.open_gpus[index] for index in self.named_gpus}

    @property
    def domains(self):
        return {core // CORES_IN_A_DOMAIN for core in self.cores}


class Machine:
    """``numbering`` is adjacent if CPU 1 is the sibling of CPU 0, and apart if CPU 8 is."""

    def __init__(self, numbering):
        self.numbering = numbering

    def __enter__(self):
        if not _WANTED:
            pytest.skip("the emulated machine is slow; set MPIRUN_KIT_TEST_HARDWARE=1 to use it")
        needs("qemu-system-x86_64", "busybox", "cpio", "depmod", "cc", *Lab.programs)
        needs_root("the emulated machine")
        self.folder = Path(tempfile.mkdtemp(prefix="mkhw", dir="/tmp"))
        try:
            self._do("up", self.numbering)
            self.work, self.probe = self.folder / "work", self.folder / "work/probe"
            execute(["cc", "-O1", "-static", SUPPORT / "hardware_probe.c", "-o", self.probe])
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._do("down")
        shutil.rmtree(self.folder)

    def _do(self, verb, *words):
        subprocess.run([SUPPORT / "hardware-lab", verb, self.folder, *words], check=True, timeout=600)

    def script(self, text, slurm=True, timeout=900):
        """Run bash text in a new folder, on Slurm's login host or outside any scheduler. Return all that it printed."""
        folder = Path(tempfile.mkdtemp(dir=self.work))
        (folder / "test.sh").write_text(f"export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1\n{text}")
        lab = (SUPPORT / "hardware-lab", "slurm" if slurm else "run", self.folder)
        done = execute([*lab, "timeout", timeout, "bash", "test.sh"], expect=None, timeout=timeout + 300, cwd=folder)
        return done.stdout + done.stderr

    def job(self, card, text, timeout=900):
        """Run bash text as a batch job."""
        lines = (
            f"cat > job.sh <<'END_OF_JOB'\n#!/bin/bash\n{text}\necho > ended\nEND_OF_JOB",
            f"sbatch -Q -t {timeout // 60} -o job.log {card} job.sh || exit",
            "until [ -e ended ]; do sleep 1; done",  # sbatch -W polls too seldom
            "cat job.log",
        )
        return self.script("\n".join(lines), timeout=timeout)

    def reports(self, output, label):
        """The reports with this label, by rank."""
        found = []
        for words in (line.split()[1:] for line in output.splitlines() if line.startswith(f"PROBE label={label} ")):
            fields = dict(word.split("=") for word in words)
            cpus, named, opened = ([int(n) for n in fields[key].split(",") if n] for key in ("cpus", "named", "open"))
            cores = [cpu // 2 if self.numbering == "adjacent" else cpu % 8 for cpu in cpus]
            found.append(
                Report(
                    label=label,
                    rank=int(fields["rank"]),
                    host=fields["host"],
                    threads=int(fields["threads"]),
                    cpus=frozenset(cpus),
                    cores=frozenset(cores),
                    named_gpus=tuple(named),
                    open_gpus=tuple(opened),
                    megabytes=int(fields["megabytes"]),
                    places=fields["places"],
                )
            )
        return sorted(found, key=lambda report: report.rank)
