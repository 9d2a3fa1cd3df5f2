"""A Fortran job on three nodes that hangs, and what its report must say."""

import json
import os
import shutil
from pathlib import Path

from support.machines import SUPPORT, lines_of, needs

DRIVER = """
    import json, sys, threading, time
    from pathlib import Path
    from mpirun_kit import JobHung, Watch, checkrun, mpi, mpirun
    atm, ocn = (mpi(name)[sys.argv[1], 2].rpn(1) for name in ("./atm", "./ocn"))
    watch = Watch(5, on_hang="kill", stall=5.5)
    def resume_once_all_have_begun():
        while Path("out").read_text().count("rank ") < 3:
            time.sleep(0.1)
        watch.resume()
    watch.pause()
    Path("out").touch()
    threading.Thread(target=resume_once_all_have_begun, daemon=True).start()
    try:
        checkrun(mpirun(atm * 2 + ocn) > "out", watch=watch, timeout=100)
    except JobHung as error:
        groups = [[g.program, g.ranks, g.hosts, [frame.function for frame in g.frames]] for g in error.stacks]
        print(json.dumps([str(error), groups]))
"""


def line_of(mark):
    """In hanging.f90."""
    return next(n for n, line in enumerate(lines_of(SUPPORT / "hanging.f90"), 1) if line.endswith(f"! {mark}"))


def build(install):
    needs("eu-stack")
    for name in ("atm", "ocn"):
        shutil.copy(install.compiled_fortran("hanging"), name)
    os.mkfifo("fifo")


def assert_the_odd_rank_is_named(install, launcher, via, how, hosts=("n1", "n2", "n3")):
    build(install)
    printed = install.script(DRIVER, how, via=via, env={"MPIRUN_KIT_LAUNCHER": launcher}).stdout
    message, groups = json.loads(printed.splitlines()[-1].strip("\0"))
    call, caller = {"message": ("MPI_Recv", "exchange"), "read": ("read", "read_forcing")}[how]
    others = f"2 ranks (0-1; ./atm, on {', '.join(hosts[:2])}) are in MPI_Allreduce, from dynamics"
    assert f"{others} (hanging.f90:{line_of('dynamics')})" in message, message
    assert f"rank 2 (./ocn, on {hosts[2]}) is in {call}, from {caller} (hanging.f90:{line_of(caller)})" in message, (
        message
    )
    assert groups[1] == ["./ocn", [2], [hosts[2]], [call, caller, "hanging"]]
    [path] = Path().glob("stacks-*.txt")
    assert str(path.absolute()) in message and "    hanging (hanging.f90:" in path.read_text()
