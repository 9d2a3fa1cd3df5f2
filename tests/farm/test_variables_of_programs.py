"""A task runs again when a variable changes that its compiled program has asked for."""

import os
import sys
from pathlib import Path

import pytest
from support.file_tasks import calls_the_library, runs_the_model
from support.machines import execute, lines_of, needs

from mpirun_kit import exe, mpi
from mpirun_kit.farm import Farm, run_files, status

ASKS = """
character(20) :: cycle
call get_environment_variable('CDA' // achar(84) // 'E', cycle)
open(10, status='scratch')
open(11, file='product'); write(11, '(a)') trim(cycle); close(11)
"""
IN_C = """
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
int main(void) { return getenv("PATH") && fprintf(fopen("product", "w"), "%%s\\n", %s("CDATE") ?: "") < 0; }
"""
SOURCES = {
    "Fortran": ("gfortran", "f95", f"{ASKS}!$omp parallel\n!$omp end parallel\nend"),
    "getenv": ("gcc", "c", IN_C % "getenv"),
    "secure_getenv": ("gcc", "c", IN_C % "secure_getenv"),
}
CYCLES = ((None, 0), (None, 1), ("2027010100", 0), ("2027010100", 1), ("2027010106", 0), (None, 0))


def build(compiler, language, text, *options, name="model"):
    needs(compiler)
    Path("source").write_text(text)
    free = ["-ffree-form"] * (compiler == "gfortran")
    execute([compiler, "-fopenmp", *free, "-x", language, "source", "-o", name, *options])


def assert_follows_the_cycle(monkeypatch, run):
    monkeypatch.delenv("CDATE", raising=False)
    for cycle, reused in CYCLES:
        monkeypatch.setenv("CDATE", cycle) if cycle else monkeypatch.delenv("CDATE", raising=False)
        run()
        assert (lines_of("product"), status("state")["reused"]) == ([cycle or ""], reused)


@pytest.mark.parametrize("how", SOURCES)
def test_a_line_follows_what_its_program_asks_for(monkeypatch, capfd, how):
    build(*SOURCES[how])
    Path("cmds").write_text("./model\n")
    assert_follows_the_cycle(monkeypatch, lambda: run_files("cmds", state="state"))
    assert "the variable CDATE changed" in capfd.readouterr().err


TASKS = {
    "command": lambda farm: farm.add(exe("./model")),
    "rank": lambda farm: farm.add(mpi("./model")),
    "call": lambda farm: farm.submit(runs_the_model),
    "item": lambda farm: list(farm.map(runs_the_model, [1])),
    "library": lambda farm: farm.submit(calls_the_library),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", TASKS)
def test_so_does_every_kind_of_task(hydra, monkeypatch, kind):
    build(*SOURCES["Fortran"])
    build("gfortran", "f95", f"subroutine forecast{ASKS}end", "-shared", "-fPIC", name="libmodel.so")

    def run():
        with Farm(state="state", slots=1) as farm:
            TASKS[kind](farm)

    assert_follows_the_cycle(monkeypatch, run)


@pytest.mark.parametrize("how", ["Fortran", "getenv"])
def test_another_job_or_a_tuned_library_repeats_nothing(monkeypatch, how):
    build(*SOURCES[how])
    Path("cmds").write_text(f"./model && ls model > listing && {sys.executable} -c pass\n")
    run_files("cmds", state="state")
    os.mkdir("scratch")
    monkeypatch.setenv("PATH", os.path.abspath("scratch"), prepend=os.pathsep)
    settings = {"OMP_STACKSIZE": "64M", "PYTHONUNBUFFERED": "1", "TIME_STYLE": "iso", "QUOTING_STYLE": "literal"}
    for name, value in (settings | {"GFORTRAN_TMPDIR": os.path.abspath("scratch")}).items():
        monkeypatch.setenv(name, value)
    assert run_files("cmds", state="state").reused == 1
