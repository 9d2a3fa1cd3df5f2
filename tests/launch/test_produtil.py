from pathlib import Path

import pytest

from mpirun_kit import MPIDisabled, PluginError, make_mpi, mpi, mpirun, openmp, plan

OLD_SCRIPT = """
    import mpirun_kit
    mpirun_kit.stand_in_for_produtil()

    import logging
    import produtil.run, produtil.prog
    from produtil.run import *
    from produtil.mpiprog import MPIRanksBase

    logger = logging.getLogger("job")
    cmd = alias(produtil.run.bigexe("sh")["-c", "exit 3"].env(**{"a.b": 1}))
    assert isinstance(cmd, produtil.prog.Runner) and prog is produtil.prog
    try:
        produtil.run.checkrun(cmd >= "log", logger=logger, sleeptime=30)
    except produtil.run.ExitStatusException as error:
        print(error.returncode, prog.shbackslash("a b"))
    ranks = mpi(batchexe("a")) * 2
    ranks += openmp(mpi("b"), threads=2)
    assert isinstance(ranks, MPIRanksBase) and not ranks.turbomode
    print([count for _, count in ranks.expand_iter(expand=False)])
"""


def test_an_old_script_runs_with_one_call_at_the_top(kit):
    assert kit.script(OLD_SCRIPT).stdout == '3 "a b"\n[2, 1]\n'


def test_the_rest_of_an_installed_produtil_stays(kit):
    Path("produtil").mkdir()
    for name, text in {"__init__": "", "run": "", "fileop": "from produtil.run import exe"}.items():
        Path(f"produtil/{name}.py").write_text(text)
    call = "import mpirun_kit; mpirun_kit.stand_in_for_produtil()"
    kit.script(f"{call}; import produtil.fileop; assert produtil.fileop.exe is mpirun_kit.exe")
    assert "before any import" in kit.script(f"import produtil.run; {call}", expect=1).stderr


def test_make_mpi():
    forced = make_mpi("pbs_cray_intel", force=True, silent=True, total_tasks=24, nodesize=48)
    assert (forced.name(), forced.can_run_mpi()) == ("pbs_cray_intel", True)
    job = mpirun(openmp(mpi("a"), 4, mpiimpl=forced), allranks=True, mpiimpl=forced)
    assert list(job.args()) == plan(job).argv == "mpiexec -n 24 --ppn 12 --depth 4 --cpu-bind depth a".split()  # noqa: SIM905
    assert (
        "--distribution=cyclic"
        in mpirun(mpi("a"), scheduler_distribution="cyclic", mpiimpl=make_mpi("srun", True)).to_shell()
    )
    with pytest.raises(MPIDisabled, match="force=True"):
        make_mpi("pbs_cray_intel")
    with pytest.raises(PluginError, match="mpirun_lsf"):
        make_mpi("mpirun_lsf", force=True)


UNEDITED = """
import logging, os, sys
sys.path.append(os.environ["USH"])
import neighbour, produtil.fileop, produtil.prog, produtil.run
from produtil.run import *

logging.basicConfig(level=logging.INFO, format="%(name)s: %(message)s")
try:
    checkrun(mpirun(mpi("false")))
except produtil.prog.ExitStatusException:
    print(__name__, sys.argv[1:], detect_mpi().can_run_mpi(), produtil.fileop.exe is exe)
try:
    run("ls")
except produtil.prog.InvalidRunArgument:
    sys.exit(len(runstr(exe("cat") | exe("tr")["-d", "b"] << "abbccc")))
"""


def test_a_script_runs_with_no_edit(any_mpi):
    files = {"scripts/job.py": UNEDITED, "scripts/neighbour.py": "", "ush/produtil/__init__.py": ""}
    files |= {"ush/produtil/run.py": "raise ImportError", "ush/produtil/fileop.py": "from produtil.run import exe"}
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    command = any_mpi.python, "-m", "mpirun_kit.compat"
    done = any_mpi.run(*command, "scripts/job.py", "-h", env={"USH": "ush"}, expect=4)
    assert done.stdout == "__main__ ['-h'] True True\n"
    assert "mpi_impl: Launch line: " in done.stderr
    assert "no script absent.py" in any_mpi.run(*command, "absent.py", expect=2).stderr


def test_a_script_under_the_stand_in_has_an_absolute_name_and_stays_main(kit):
    Path("job.py").write_text("import atexit, sys\natexit.register(lambda: print(sys.modules['__main__'].__file__))\n")
    assert kit.run(kit.python, "-m", "mpirun_kit.compat", "job.py").stdout == f"{Path('job.py').absolute()}\n"


IN_PLACE = """
from produtil.run import *

def configure(command):
    command = command.env(C=3)

show = exe("sh")["-c", "echo $A$B$C $PWD"]
fixed = alias(show)
show.env(A=1)
show.env(B=2).cd("/usr")
configure(show)
fixed.env(A=9)
ranks = mpi("printenv")["A"] * 2
ranks.env(A=4)
print(runstr(show), runstr(fixed).partition("/")[0], runstr(mpirun(ranks)), sep="|")
"""


def test_a_discarded_change_takes_effect_as_in_produtil(any_mpi):
    Path("job.py").write_text(IN_PLACE)
    assert any_mpi.run(any_mpi.python, "-m", "mpirun_kit.compat", "job.py").stdout == "123 /usr\n||4\n4\n\n"
