"""The observer sees every file that strace does, and changes nothing that a program does."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from support.farms import files_of
from support.machines import execute, lines_of, needs, needs_root

from mpirun_kit import exe
from mpirun_kit.farm import Farm, run_files, status
from mpirun_kit.observer import library

FORTRAN = """
integer :: dt
logical :: restarts
namelist /run/ dt
open(10, file='input.nml'); read(10, run); read(11, *) dt
inquire(file='restart', exist=restarts)
write(51, *) dt
open(12, file='scratch'); close(12, status='delete')
end
"""
LINES = {
    "bash": "bash -c '. ./settings; [ -e absent ]; for f in data/*; do read -r x < $f; done; echo $x > out'",
    "ksh": "ksh -c '. ./settings; [ -e absent ]; for f in data/*; do read -r x < $f; done; echo $x > out'",
    "cp": "cp -r data copy && mv copy moved && ln -s data/a link && sort link -o out && rm data/b",
    "sed": "sed -i s/1/2/ data/a; install -D data/b deep/er/b; find data -newer settings > out; du -s data",
    "tar": "tar cf all.tar data settings && mkdir x && tar xf all.tar -C x",
    "awk": """awk 'BEGIN { getline x < "settings"; system("cat data/b") } { print > "out" }' data/a""",
    "perl": """perl -e 'require "./own.pl"; open F, $_ for glob "data/*"; -e "absent"; open O, ">out"'""",
    "python": f"{sys.executable} -B -c \"import own, shutil, os; shutil.copytree('data', 'c'); os.path.exists('no')\"",
    "gfortran": "./model.x; gfortran -c model.f90",
    "ncks": "ncgen -o in.nc field.cdl && ncks -O -4 -v t in.nc out.nc && ncatted -a units,t,o,c,K out.nc",
}


def files_here():
    return {str(path) for path in Path().rglob("*") if not path.is_dir()}


def prepare(folder):
    os.makedirs(f"{folder}/data")
    texts = {"data/a": "1", "data/b": "2", "settings": "DT=1", "own.pl": "1;", "own.py": "", "model.f90": FORTRAN}
    texts |= {"input.nml": "&run dt=1 /", "fort.11": "3", "unused": ""}
    texts["field.cdl"] = "netcdf f { dimensions: x = 1; variables: float t(x); data: t = 1; }"
    for name, text in texts.items():
        Path(folder, name).write_text(text + "\n")


def seen_by_strace(line):
    """The user's files that were there before or after, or are called absent, and that any call named."""
    before = files_here()
    execute(["strace", "-f", "-y", "-qq", "-e", "trace=%file", "-o", "../trace", "bash", "-c", line])
    named = re.findall(
        r'(?:<(/[^>]*)>, )?"([^"\n]*)"', re.sub(r"execve\((\S+), .*", r"\1", Path("../trace").read_text())
    )
    paths = {os.path.relpath(os.path.join(folder or ".", name)) for folder, name in named}
    return paths & {*before, *files_here(), "absent", "no", "restart"}


@pytest.mark.slow
@pytest.mark.parametrize("tool", LINES)
def test_no_file_that_strace_sees_is_missed(tool):
    needs("strace", *[tool] * (tool != "python"), *["ncgen"] * (tool == "ncks"))
    prepare("traced")
    if tool == "gfortran":
        execute(["gfortran", "model.f90", "-o", "model.x"], cwd="traced")
    shutil.copytree("traced", "observed")
    os.chdir("traced")
    expected = seen_by_strace(LINES[tool])
    os.chdir("../observed")
    Path("cmds").write_text(f"( {LINES[tool]} )\n")
    assert run_files("cmds", state="state").returncode == 0
    seen = files_of(1)
    assert len(expected) > 2 and expected - seen.keys() == set() and "unused" not in seen
    assert run_files("cmds", state="state").reused == 1


def test_a_namelist_that_fortran_opens_for_writing_is_an_input():
    needs("gfortran")
    prepare(".")
    execute(["gfortran", "model.f90", "-o", "model.x"])
    Path("cmds").write_text("./model.x\n")
    run_files("cmds", state="state")
    assert files_of(1) == {
        **dict.fromkeys(["model.x", "input.nml", "fort.11"], "read"),
        "restart": "looked for",
        "fort.51": "made",
    }


PROGRAM = r"""
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>
void *reads(void *unused) { for (int i = 0; i < 200; i++) close(open("data", O_RDONLY)); return unused; }
int main(int count, char **words) {
    struct stat status;
    pthread_t threads[8];
    pthread_attr_t small;
    const char *how = words[1];
    if (!strcmp(how, "closed")) for (int i = 3; i < 1024; i++) close(i);
    if (!strcmp(how, "crowded")) setrlimit(RLIMIT_NOFILE, &(struct rlimit){4, 4});
    if (!strcmp(how, "limited")) setrlimit(RLIMIT_FSIZE, &(struct rlimit){1000, 1000});
    if (!strcmp(how, "vfork")) { if (!vfork()) execlp("cat", "cat", "data", NULL), _exit(9); wait(NULL); }
    if (!strcmp(how, "threads")) {
        pthread_attr_init(&small), pthread_attr_setstacksize(&small, 32768);
        for (int i = 0; i < 8; i++) pthread_create(threads + i, &small, reads, NULL);
        for (int i = 0; i < 8; i++) pthread_join(threads[i], NULL);
    }
    errno = 77;
    int file = open("data", O_RDONLY), kept = errno;
    char first = 0;
    (void)!read(file, &first, 1);
    printf("%c %d %d %d", first, file, kept, stat((char *)8, &status));
    printf(" %d %s\n", open("absent", O_RDONLY) < 0 ? errno : 0, count > 2 ? realpath("/tmp/.", NULL) : "");
}
"""


def as_without_it(line, is_observed=True):
    """It must print what it would without the observer, and run again once its data has changed."""
    Path("data").write_text("1")
    Path("cmds").write_text(f"( {line} ) > out 2>&1\n")
    assert run_files("cmds", state="state").returncode == 0
    assert Path("out").read_text() == (done := execute(["bash", "-c", line])).stdout + done.stderr
    assert ("not seen" not in files_of(1).values()) == is_observed
    assert run_files("cmds", state="state").reused == 1


def build(*options):
    needs("gcc")
    execute(["gcc", "-w", "-xc", "-", "-o", "program", "-pthread", *options], input=PROGRAM)


@pytest.mark.parametrize(
    "line",
    [
        *(f"./program {how} more" for how in ("closed", "vfork", "threads")),
        "env -i ./program plain",
        "env -i /bin/sh -c '/usr/bin/env; /bin/cat data'",
        "LD_PRELOAD=libm.so.6 ./program plain",
    ],
)
def test_a_program_is_observed_and_unharmed(line):
    build()
    as_without_it(line)
    Path("data").write_text("2")
    assert run_files("cmds", state="state").reused == 0


def test_one_with_a_sanitizer_is_too():
    needs("gcc")
    text = '#include <stdio.h>\nint main(void) { FILE *data = fopen("data", "r"); putchar(getc(data)); fclose(data); }'
    execute(["gcc", "-xc", "-", "-o", "program", "-fsanitize=address"], input=text)
    as_without_it("./program")
    assert files_of(1)["data"] == "read"


@pytest.mark.parametrize("how", ["crowded", "limited"])
def test_one_that_leaves_no_room_for_a_record_counts_as_unobserved(how):
    build()
    as_without_it(f"./program {how} | cat", is_observed=False)


@pytest.mark.parametrize("kind", ["static", "setuid", "container"])
def test_one_that_cannot_be_observed_counts_by_its_arguments(kind, capfd):
    build(*["-static"] * (kind == "static"))
    os.chmod("program", 0o4755 if kind == "setuid" else 0o755)
    Path("apptainer").write_text('#!/bin/sh\necho "$LD_PRELOAD"; exec "$@"\n')
    os.chmod("apptainer", 0o755)
    as_without_it(f"{'./apptainer ' * (kind == 'container')}./program plain --in=data", is_observed=False)
    assert capfd.readouterr().err.count("cannot observe") == 1
    Path("data").write_text("2")
    assert run_files("cmds", state="state").reused == 0


@pytest.mark.slow
def test_a_task_with_too_many_files_counts_as_unobserved_and_keeps_the_journal_small():
    Path("cmds").write_text("""perl -e '-e "some/folder/file_$_.nc" for 1..300_000'\n""")
    assert [run_files("cmds", state="state").reused for _ in range(2)] == [0, 1]
    assert "not seen" in files_of(1).values() and os.path.getsize("state/journal.jsonl") < 200_000


def test_a_full_disk_for_the_logs_stops_no_task(kit):
    needs_root("a mount of its own")
    Path("cmds").write_text("for n in $(seq 3000); do [ -e absent$n ]; done; echo 1 >> ran\necho 2 >> ran\n")
    for size in ("4k", "40k"):
        farm = f"mount -t tmpfs -o size={size} none /dev/shm; {kit.tool('mpirun-kit')} farm cmds -j 1 --state {size}"
        assert "cannot observe" in kit.run("unshare", "-m", "sh", "-ec", farm).stderr
    assert lines_of("ran") == ["1", "2", "1", "2"]


def test_with_the_observer_off_a_line_counts_by_the_files_that_it_names(monkeypatch):
    monkeypatch.setenv(library.SWITCH, "off")
    Path("cmds").write_text("cat data > out\n")
    for text, reused in (("1", 0), ("1", 1), ("2", 0)):
        Path("data").write_text(text)
        assert (run_files("cmds", state="state").reused, Path("out").read_text()) == (reused, text)


@pytest.mark.parametrize("observe", ["on", "off"])
def test_an_unobserved_line_that_is_put_back_runs_again_if_another_has_written_its_file(monkeypatch, observe):
    needs("gcc")
    text = "#include <stdio.h>\nint main(int count, char **words) { puts(words[1]); }"
    execute(["gcc", "-xc", "-", "-o", "say", "-static"], input=text)
    monkeypatch.setenv(library.SWITCH, observe)
    for word in ("first", "second", "first"):
        Path("cmds").write_text(f"./say {word} > out\n")
        assert (run_files("cmds", state="state").reused, lines_of("out")) == (0, [word])


def test_so_does_an_unobserved_model_whose_file_was_waited_for_from_another():
    needs("gcc")
    text = '#include <stdio.h>\nint main(int count, char **words) { fputs(words[1], fopen("hour", "w")); }'
    execute(["gcc", "-xc", "-", "-o", "model", "-static"], input=text)
    for word, is_reused in (("warm", False), ("cold", False), ("warm", False), ("warm", True)):
        with Farm(state="state", slots=1) as farm:
            hour = farm.wait_for("hour", until=farm.add(exe("./model")[word]))
            assert farm.submit(lambda path: Path(path).read_text(), hour).result() == word
        assert status("state")["reused"] == 3 * is_reused


def test_a_farm_without_a_state_folder_or_a_retry_loads_no_observer():
    Path("cmds").write_text("echo $LD_PRELOAD $MPIRUN_KIT_FILES > out\n")
    run_files("cmds")
    assert lines_of("out") == [""]


def test_a_line_that_launches_through_the_kit_is_reused(any_mpi):
    """What the kit does for itself there is none of the line's business."""
    Path("cmds").write_text(f"{any_mpi.tool('mpirun-kit')} run -n 2 sh -c 'cat first.nml >> ran'\n")
    for name in ("first.nml", "unused.nml"):
        Path(name).write_text("rank\n")
        said = any_mpi.cli("farm", "cmds", "--state", "state", "--cpus", min(2, len(os.sched_getaffinity(0)))).stderr
        assert "cannot observe" not in said and "overruled" not in said
    assert lines_of("ran") == ["rank"] * 2
