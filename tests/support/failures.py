"""The table of failures: a coupled launch of six ranks on two nodes, in which the last rank of the ocean fails."""

import json
import os
import re
import shutil
from pathlib import Path

from support.machines import SUPPORT, execute, missing

# For each way to fail: the status, the cause, and the words that follow the rank's name.
CAUSES = {
    "exit": (17, "exit status", "exited with status 17."),
    "_exit": (23, "exit status", "exited with status 23."),
    "exit139": (139, "exit status", "exited with status 139."),
    "segfault": (-11, "signal", "was killed by SIGSEGV."),
    "kill": (-9, "signal", "was killed by SIGKILL."),
    "abort": (19, "MPI_Abort", "called MPI_Abort(19)."),
    "mistake": (None, "MPI_Abort", "was aborted by an error in MPI_Send."),
    "library": (127, "missing library", "could not load the library libgone.so."),
}

_TRIES = 8

DRIVER = """
    import json, sys
    from mpirun_kit import ExitStatusException, checkrun, mpi, mpirun

    others, *ways = sys.argv[1:]
    for how in ways:
        atm, ocn = (mpi(name)[how, 5, others] for name in ("./atm", "./ocn"))
        last = mpi("./unloadable") if how == "library" else ocn
        try:
            checkrun(mpirun(atm.cpus(2) * 3 + ocn.cpus(3) + ocn.cpus(2) + last.cpus(2)) >= how + ".log", timeout=100)
        except ExitStatusException as error:
            print(json.dumps({"how": how, "status": error.status, "failure": error.failure, "message": str(error)}))
"""


def build(install, folder="."):
    """Compile atm, ocn, and a program whose library is gone."""
    if not install.tool("mpicc") or not shutil.which("cc"):
        missing(f"{install.name} has no mpicc")
    folder, library = Path(folder).absolute(), Path(install.python).parent.parent / "lib"
    words = SUPPORT / "failing.c", "-o", folder / "atm", f"-Wl,-rpath,{library}"
    install.run(install.tool("mpicc"), *words, env={"I_MPI_ROOT": library.parent})
    shutil.copy(folder / "atm", folder / "ocn")
    execute(["cc", "-shared", "-xc", "-", "-o", "libgone.so"], input="int gone;", cwd=folder)
    words = "-xc", "-", "-o", "unloadable", "-L.", "-Wl,--no-as-needed", "-lgone"
    execute(["cc", *words], input="int main(void) { return 0; }", cwd=folder)
    os.remove(folder / "libgone.so")


def table(install, launcher, via, ways, others="sleep"):
    """What the error says for each way to fail. Where the launcher has lost MPI's message, that cell is run again."""
    build(install)
    env = {"MPIRUN_KIT_LAUNCHER": launcher}
    cells, wanted = {}, list(ways)
    for _ in range(_TRIES):
        printed = install.script(DRIVER, others, *wanted, via=via, env=env, timeout=230).stdout
        latest = [json.loads(line) for line in printed.splitlines()]
        assert [cell["how"] for cell in latest] == wanted
        cells |= {cell["how"]: cell for cell in latest}
        if not (wanted := [cell["how"] for cell in latest if launcher != "slurm_srun" and _abort_was_lost(cell)]):
            break
    return list(cells.values())


def _abort_was_lost(cell):
    """Hydra alone loses it in about one launch in ten, and Open MPI more seldom. No other rank may then be blamed."""
    said = Path(f"{cell['how']}.log").read_text()
    if CAUSES[cell["how"]][1] != "MPI_Abort" or re.search(r"Abort\(|MPI_ABORT was|An error occurred in", said):
        return False
    assert cell["failure"][1] in (None, 5) and cell["status"] != 0, cell["message"]
    return True


def assert_named(cell, host="n2"):
    status, cause, words = CAUSES[cell["how"]]
    program = "./unloadable" if cell["how"] == "library" else "./ocn"
    assert cell["failure"] == [program, 5, host, cause], cell["message"]
    assert cell["message"].startswith(f"{program} (rank 5, on {host}) {words}")
    assert cell["status"] == status if status else cell["status"] != 0
    assert "The end of its output:" in cell["message"]
