"""Launches that run side by side, and signals for ranks. Each works in a job of three nodes of eight CPUs."""

import json
import os
import signal
from pathlib import Path

from support.machines import assert_nothing_left, lines_of, until

PRELUDE = """
    import collections, json, os, pathlib, time, warnings
    from mpirun_kit import *

    def ranks(name, until=""):
        wait = f"until [ -e {until} ]; do sleep 0.2; done" if until else ""
        return mpi("sh")["-c", f"hostname >> {name}.hosts; {wait}"]

    def hosts(name):
        return collections.Counter(pathlib.Path(f"{name}.hosts").read_text().split())
"""

SIDE_BY_SIDE = """
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        forecast = runbg(ranks("forecast", until="go") * 10, timeout=100)
        checkrun(ranks("spread").rpn(2) * 2, timeout=100)
        checkrun(ranks("coupled") * 4 + openmp(ranks("coupled"), 2) * 5, timeout=100)
        large = runbg(ranks("large") * 15, timeout=100)
        pathlib.Path("go").touch()
        assert (forecast.wait(), large.wait()) == (0, 0)
    crowded = [str(warning.message) for warning in said if "Too little" in str(warning.message)]
    print(json.dumps([*map(hosts, ["forecast", "spread", "coupled", "large"]), crowded]))
"""


def assert_launches_take_what_is_free(install, launcher, via, when_crowded):
    done = install.script(PRELUDE + SIDE_BY_SIDE, via=via, env={"MPIRUN_KIT_LAUNCHER": launcher})
    forecast, spread, coupled, large, crowded = json.loads(done.stdout)
    assert forecast == {"n1": 8, "n2": 2}
    assert spread == {"n3": 2}
    assert coupled == {"n2": 5, "n3": 4}
    assert sum(large.values()) == 15
    assert len(crowded) == 1 and "large.hosts" in crowded[0] and when_crowded in crowded[0]
    assert not list(Path().glob(".mpirun_kit.*"))


NOTING_PID = "sh", "-c", 'echo $$ > caller; exec "$@"', "sh"
LISTENER = """
trap 'echo USR1 >> heard' USR1
trap 'echo USR2 >> heard' USR2
echo >> ready
until [ -e go ]; do sleep 0.1 & wait; done
"""


def assert_signals_arrive(install, launcher, via=(), ranks=("-n", 4, "--ppn", 2)):
    """Each of four ranks hears each signal once, and the launch goes on."""
    words = "run", "--launcher", launcher, "--timeout", 100, *ranks, "sh", "-c", LISTENER
    with install.start(*NOTING_PID, install.tool("mpirun-kit"), *words, via=via) as caller:
        until(lambda: len(lines_of("ready")) == 4)
        for count, number in ((4, signal.SIGUSR1), (8, signal.SIGUSR2)):
            os.kill(int(lines_of("caller")[0]), number)
            until(lambda count=count: len(lines_of("heard")) >= count)
        Path("go").touch()
        assert caller.wait(100) == 0
    assert lines_of("heard") == ["USR1"] * 4 + ["USR2"] * 4
    assert_nothing_left()


def assert_a_coupled_model_checkpoints(install, launcher, via=(), env=None, seconds=7):
    """Its restart file takes longer to write than the kit's own grace, and each signal comes once."""
    model = install.compiled_fortran("checkpoint")
    words = "run", "--launcher", launcher, "-n", 2, model, "atm", seconds, ":", "-n", 1, model, "ocn", 0

    def restarts():
        return [path.read_text() for path in Path().glob("*.restart")]

    with install.start(*NOTING_PID, install.tool("mpirun-kit"), *words, via=via, env=env) as caller:
        until(lambda: len(list(Path().glob("*.up"))) == 3)
        os.kill(int(lines_of("caller")[0]), signal.SIGUSR1)
        until(lambda: restarts() == ["1 0\n"] * 3, explain=restarts)
        os.kill(int(lines_of("caller")[0]), signal.SIGTERM)
        assert caller.wait(100) != 0
    assert restarts() == ["1 1\n"] * 3
    assert_nothing_left()
