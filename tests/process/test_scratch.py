"""A run clears the scratch folders of runs that were killed, and no others."""

from pathlib import Path

import pytest
from support.machines import until

MAKE = "import sys; from mpirun_kit.process import scratch; scratch.make(folder := scratch.new_name('.')); "


@pytest.mark.parametrize("words", [("run", "true"), ("farm", "/dev/null")])
def test_only_a_dead_runs_folder_is_cleared(any_mpi, words):
    def folders():
        return set(Path().glob(".mpirun_kit.*"))

    any_mpi.script(MAKE + "scratch.keep(folder)")
    with any_mpi.start(any_mpi.python, "-c", MAKE + "open('made', 'w'); import time; time.sleep(300)"):
        until(Path("made").exists)
        wanted = folders()
        any_mpi.script(MAKE)
        assert len(folders()) == 3
        any_mpi.cli(*words)
        assert folders() == wanted
