"""The observer sees a rank leave MPI where no wrapper can, and harms no program."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import failures
from support.machines import execute, install, missing, needs, needs_root

from mpirun_kit import ExitStatusException, checkrun, mpi, plan, runstr
from mpirun_kit.observer import library


@pytest.fixture
def mpich():
    failures.build_fortran(mpich := install("mpich"))
    return mpich


@pytest.fixture
def on_a_cray(mpich, pals):
    def launch(*words, expect=1, **env):
        return mpich.cli("run", "--timeout", 100, *words, expect=expect, env={"PALS_STAND_IN_PMI": 1, **env})

    return launch


def compiled(name, text, *options):
    needs("gcc")
    execute(["gcc", "-xc", "-", "-o", name, *options], input=text)
    return f"./{name}"


def test_it_needs_libc_alone_and_allocates_nothing():
    needs("nm")
    needed = {line.split()[0].rpartition("/")[2] for line in execute(["ldd", library.PATH]).stdout.splitlines()}
    assert {name for name in needed if name.startswith("lib")} <= {"libc.so.6", "libdl.so.2"}
    imported = {word.partition("@")[0] for word in execute(["nm", "-Du", library.PATH]).stdout.split()}
    assert "dlsym" in imported and not imported & {"malloc", "calloc", "realloc", "strdup", "setenv", "sigaction"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("exec ./atm stop 1 talk", "before MPI_Finalize"),
        ("./atm stop_text -1 talk; echo went on", "before MPI_Finalize"),
        ("./atm error_stop -1 talk; echo went on", "before MPI_Finalize"),
        ("./atm healthy 0 talk & sleep 2; kill -KILL $!; wait; echo went on", "before MPI_Finalize"),
        ("export LD_PRELOAD=libm.so.6; exec ./atm stop -1 talk", "before MPI_Finalize"),
        ("exec ./atm before_init 0 talk", "before MPI_Init"),
        ("./atm before_init 0 talk; echo went on", "before MPI_Init"),
    ],
)
def test_under_pals_a_script_hides_no_stop(on_a_cray, command, words):
    said = on_a_cray("-n", 2, "bash", "-c", command).stderr.splitlines()[-1]
    assert "left early" in said and words in said and "--trust-exit" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "./atm before_init 0 talk && ./atm healthy 9 talk",
        "./atm healthy 9 talk && exec ./atm before_init 0 talk",
        "[ -e absent ] && ./atm stop 0 talk; true",
    ],
)
def test_a_script_may_ask_its_model_for_a_version_or_not_run_it(mpich, command, request):
    mpich.cli("run", "-n", 2, "bash", "-c", command)
    assert "mpirun-kit" not in request.getfixturevalue("on_a_cray")("-n", 2, "bash", "-c", command, expect=0).stderr


def test_one_rank_that_ends_before_init_fails_only_with_a_message(on_a_cray):
    on_a_cray("-n", 1, "./atm", "before_init", 0, "talk", expect=0)
    assert "before MPI_Init" in on_a_cray("-n", 1, "./atm", "no_namelist", 0, "talk").stderr


def test_what_fortran_has_buffered_is_still_written(on_a_cray):
    assert on_a_cray("-n", 2, "./atm", "unfinalized", 0, "talk").returncode == 1
    assert "worked on" in on_a_cray("-n", 1, "./atm", "unfinalized", 0, "talk").stdout


def test_mpi4py_loads_its_library_privately_and_is_seen(on_a_cray, mpich):
    code = "import os; from mpi4py import MPI; os._exit(0)"
    assert "left early" in on_a_cray("-n", 2, mpich.python, "-c", code).stderr
    on_a_cray("-n", 2, mpich.python, "-c", "from mpi4py import MPI", expect=0)


def test_an_exec_between_init_and_finalize_is_an_early_end(mpich):
    code = "import os; from mpi4py import MPI; os.execlp('true', 'true')"
    assert "left early" in mpich.cli("run", mpich.python, "-c", code, expect=1).stderr


def test_one_rank_under_the_other_mpis_launcher(mpich):
    shutil.copy(install("openmpi4").compiled_fortran(), "other")
    assert "left early" in mpich.cli("run", "-n", 1, "./other", "stop", 0, "talk", expect=1).stderr


@pytest.mark.parametrize("observe", ["on", "off"])
def test_several_ranks_that_all_end_before_init_fail(mpi_install, observe):
    failures.build_fortran(mpi_install)
    words, env = ("./atm", "before_init", 0, "talk"), {library.SWITCH: observe}
    assert "before MPI_Init" in mpi_install.cli("run", "-n", 2, *words, env=env, expect=1).stderr
    mpi_install.cli("run", "-n", 2, "--trust-exit", *words, env=env)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["own", "slurm_srun"])
def test_trusted_ranks_need_not_finalize_and_the_last_works_on(mpi_install, request, launcher):
    failures.build_fortran(mpi_install)
    via = () if launcher == "own" else request.getfixturevalue("lab").salloc("-N2", "-n2")
    assert (
        "worked on" in mpi_install.cli("run", "-n", 2, "--trust-exit", "./atm", "unfinalized", 1, "x", via=via).stdout
    )
    said = mpi_install.cli("run", "-n", 2, "--trust-exit", "./atm", "error_stop", 1, "talk", via=via, expect=1).stderr
    assert "(rank 1, on" in said


def test_trust_is_for_one_program(mpich, request):
    trusted_stops = "--trust-exit", "./atm", "unfinalized", 9, "x", ":", "./ocn", "unfinalized", 9, "x"
    assert "./ocn (rank 1" in mpich.cli("run", *trusted_stops, expect=1).stderr
    assert (
        "MPI_Abort(0)"
        in mpich.cli("run", "--trust-exit", "./atm", "abort0", 1, "x", ":", "./ocn", "abort0", 1, "x", expect=1).stderr
    )
    on_a_cray = request.getfixturevalue("on_a_cray")
    assert "./ocn (rank 1" in on_a_cray(*trusted_stops).stderr
    on_a_cray("-n", 2, "--trust-exit", "./atm", "unfinalized", 9, "x", expect=0)


@pytest.mark.slow
def test_a_coarray_program_ends_with_stop():
    openmpi = install("openmpi4")
    Path("m.f90").write_text(
        "integer total\ntotal = this_image(); call co_sum(total); print '(i0)', total\nstop\nend\n"
    )
    if openmpi.run("mpif90", "-fcoarray=lib", "m.f90", "-lcaf_openmpi", expect=None).returncode:
        missing("OpenCoarrays is not installed")
    assert "--trust-exit" in openmpi.cli("run", "-n", 2, "./a.out", expect=1).stderr
    assert openmpi.cli("run", "-n", 2, "--trust-exit", "./a.out").stdout.split() == ["3", "3"]


def test_a_table_trusts_an_exit(mpich):
    Path("jobs.yaml").write_text("jobs: {caf: {ranks: 2, trust_exit: true}}\n")
    words = "--table", "jobs.yaml", "--job", "caf", "./atm", "unfinalized", 9, "x"
    assert "rank 1 of 2" in mpich.cli("run", *words).stdout


@pytest.mark.parametrize("clearing", [("env", "-i"), ("./container", "--cleanenv")])
def test_ranks_that_lose_their_launchers_variables_fail(mpich, clearing):
    Path("container").write_text('#!/bin/sh\nshift; exec env -i "$@"\n')
    Path("container").chmod(0o755)
    done = mpich.cli("run", "-n", 2, *clearing, "./atm", "healthy", 9, "x", expect=1)
    assert "No rank joined the launch's MPI world" in done.stderr
    mpich.cli("run", "-n", 2, *clearing, "/bin/true")


def test_plan_and_check_say_what_nothing_can_see(on_a_cray, mpich):
    static = compiled("static", "int main(void) { return 0; }", "-static")
    assert "Nothing can see whether a rank of ./static leaves MPI early" in plan(mpi(static) * 2).explain()
    assert "Not checked: Nothing can see" in mpich.cli("check", "-n", 2, static, expect=None).stdout
    for seen in (mpi("./atm") * 2, mpi(static).trust_exit()):
        assert "Nothing can see" not in plan(seen).explain()
    assert "Nothing can see" not in plan(mpi(static), launcher="hydra").explain()
    assert "switched off by" in mpich.cli("plan", "-n", 2, "./atm", env={library.SWITCH: "off"}).stdout


PRELOAD = mpi("printenv")["LD_PRELOAD"]


def test_it_joins_a_preload_and_can_be_switched_off(hydra, monkeypatch):
    assert runstr(PRELOAD.env(LD_PRELOAD="libm.so.6")) == f"libm.so.6:{library.PATH}\n"
    monkeypatch.setenv("LD_PRELOAD", "libm.so.6")
    assert runstr(PRELOAD) == f"libm.so.6:{library.PATH}\n"
    Path("site.yaml").write_text("observe: false\n")
    assert runstr(PRELOAD, site="site.yaml") == "libm.so.6\n"
    monkeypatch.setenv(library.SWITCH, "off")
    assert runstr(PRELOAD) == "libm.so.6\n"


@pytest.mark.parametrize("through", [(), ("sh", "-c", '"$@"', "sh")])
def test_it_stays_out_of_a_containers_runtime(hydra, through):
    shutil.copy("/usr/bin/env", "apptainer")
    assert runstr(mpi([*through, "./apptainer", "sh", "-c", "echo [$LD_PRELOAD]"])) == "[]\n"


def test_it_stays_out_of_a_new_root(hydra):
    needs_root("chroot")
    Path("root").mkdir()
    compiled("root/show", '#include <stdlib.h>\nint main(void) { return !!getenv("LD_PRELOAD"); }', "-static")
    assert checkrun(mpi("sh")["-c", "PATH=$PATH:/usr/sbin chroot root /show"]) == 0


def test_a_sanitized_program_starts(hydra):
    needs("gcc")
    if subprocess.run(["gcc", "-fsanitize=address", "-xc", "-"], input=b"int main() {}", check=False).returncode:
        missing("gcc has no AddressSanitizer")
    assert checkrun(mpi("./a.out")) == checkrun(mpi("sh")["-c", "./a.out"]) == 0


@pytest.mark.parametrize("words", [["./foreign"], ["sh", "-c", "./foreign"]])
def test_a_program_with_a_loader_of_its_own_goes_without(hydra, words):
    shutil.copy(library.loader_of("/bin/sh"), "ld-own.so")
    text = '#include <stdlib.h>\nint main(void) { return !!getenv("LD_PRELOAD"); }'
    compiled("foreign", text, f"-Wl,--dynamic-linker={os.getcwd()}/ld-own.so")
    assert checkrun(mpi(words)) == 0


EXECS = r"""
#define _GNU_SOURCE
#include <errno.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
#define TRY(call) if (!vfork()) { call; _exit(errno); } wait(&status); printf("%d\n", status >> 8); fflush(stdout);
int main(void) {
    char *words[] = {"sh", "-c", "exit $A", NULL}, *variables[] = {"A=7", NULL};
    int status;
    TRY(execl("/bin/sh", "sh", "-c", "exit 3", NULL))
    TRY(execlp("sh", "sh", "-c", "exit 4", NULL))
    TRY(execle("/bin/sh", "sh", "-c", "exit $A", NULL, variables))
    TRY(execvpe("sh", words, variables))
    TRY(execve("/bin/sh", words, NULL))
    TRY(execvp("absent", words))
    TRY(execv("/", words))
    printf("%d\n", posix_spawnp(NULL, "absent", NULL, NULL, words, variables));
}
"""


def test_every_way_to_run_a_program_works_as_before(hydra):
    program = compiled("execs", EXECS)
    assert (
        runstr(mpi(program)).split() == execute([program]).stdout.split() == ["3", "4", "7", "7", "0", "2", "13", "2"]
    )


def test_a_wrapper_that_cannot_fork_fails_the_launch(hydra, monkeypatch):
    text = """#define _GNU_SOURCE
        #include <dlfcn.h>
        #include <errno.h>
        #include <stdlib.h>
        int fork(void) {
            if (getenv("PMI_RANK") && atoi(getenv("PMI_RANK"))) return errno = EAGAIN, -1;
            return ((int (*)(void))dlsym(RTLD_NEXT, "fork"))();
        }"""
    monkeypatch.setenv("LD_PRELOAD", os.path.abspath(compiled("full.so", text, "-shared", "-fPIC")))
    with pytest.raises(ExitStatusException, match=r"rank 1, .* exited with status 126"):
        checkrun(mpi("sleep")[200] * 2, timeout=100)


def test_ranks_of_a_container_that_joins_by_parent_share_one(mpich):
    Path("podman-hpc").write_text("#!/bin/sh\necho $PPID\n")
    Path("podman-hpc").chmod(0o755)
    done = mpich.cli("run", "-n", 2, "./podman-hpc", "shared-run")
    assert len(set(done.stdout.split())) == 1 and "without the kit's wrapper" in done.stderr
