"""The table of failures: a coupled launch of six ranks on two nodes, in which the last rank of the ocean fails."""

import json
import os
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

_LEFT_EARLY = (1, "left early", "left early: it exited with status 0 before MPI_Finalize")
FORTRAN_CAUSES = {
    "stop": _LEFT_EARLY,
    "stop_text": _LEFT_EARLY,
    "error_stop": (1, "exit status", "exited with status 1."),
    "abort0": (1, "MPI_Abort", "called MPI_Abort(0)."),
    "abort256": (1, "MPI_Abort", "called MPI_Abort(256)."),
    "before_init": (1, "left early", "left early: it exited before MPI_Init"),
}
ROUNDS = int(os.environ.get("MPIRUN_KIT_TEST_ROUNDS", 1))  # these are races

DRIVER = """
    import json, sys
    from mpirun_kit import ExitStatusException, checkrun, mpi, mpirun

    others, *ways = sys.argv[1:]
    for how in ways:
        atm, ocn = (mpi(name)["stop" if how == "before_init" else how, 5, others] for name in ("./atm", "./ocn"))
        last = mpi("./unloadable") if how == "library" else mpi("./ocn")[how, 5, others]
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


def build_fortran(install):
    """Compile atm and ocn. As a model does, they name only the MPI's library for Fortran."""
    shutil.copy(install.compiled_fortran(), "atm")
    shutil.copy("atm", "ocn")


def table(install, launcher, via, ways, others="sleep"):
    """What the error says for each way to fail. The ways are all C's, or all Fortran's."""
    (build_fortran if FORTRAN_CAUSES.keys() >= set(ways) else build)(install)
    cells = []
    for _ in range(ROUNDS):
        printed = install.script(DRIVER, others, *ways, via=via, env={"MPIRUN_KIT_LAUNCHER": launcher}, timeout=230)
        cells += map(json.loads, printed.stdout.splitlines())
    assert [cell["how"] for cell in cells] == list(ways) * ROUNDS
    return cells


def assert_named(cell, host="n2"):
    status, cause, words = (CAUSES | FORTRAN_CAUSES)[cell["how"]]
    program = "./unloadable" if cell["how"] == "library" else "./ocn"
    assert cell["failure"] == [program, 5, host, cause], cell["message"]
    if cell["how"] == "mistake" and "show_help.c" in cell["message"]:  # Open MPI 4 says that it has lost MPI's message
        words = "called MPI_Abort("
    assert cell["message"].startswith(f"{program} (rank 5, on {host}) {words}"), cell["message"]
    assert cell["status"] == status if status else cell["status"] != 0
    assert cell["how"] == "before_init" or "The end of its output:" in cell["message"]
