"""A task gets os.environ as it was when the task was added."""

import os
from pathlib import Path

from support.machines import lines_of

from mpirun_kit import exe, mpi
from mpirun_kit.farm import Actor, Farm, current, status

SAY = 'echo "$0 ${MEMBER-none}" >> ran'


def test_every_kind_of_task_gets_the_variables_of_its_moment(hydra, monkeypatch):
    def member(*_):
        return os.environ.get("MEMBER")

    class Teller(Actor):
        def handle(self, message):
            return member()

    monkeypatch.setenv("MEMBER", "0")
    answers = {}
    with Farm(slots=2) as farm:
        for value in ("1", "a b$c", None, "0"):
            monkeypatch.delenv("MEMBER", raising=False)
            if value is not None:
                monkeypatch.setenv("MEMBER", value)
            farm.add(exe("sh")["-c", SAY, f"command for {value}:"])
            farm.add(mpi("sh")["-c", SAY, f"rank for {value}:"])
            call = farm.submit(member)
            child = farm.submit(lambda: current().add_child(member))
            answers[value] = call, child, farm.spawn(Teller).ask("which"), farm.map(member, range(3))
        for value, (*futures, items) in answers.items():
            assert [each.result() for each in futures] + list(items) == [value] * 6
    expected = [f"{kind} for {value}: {value or 'none'}" for kind in ("command", "rank") for value in answers]
    assert sorted(lines_of("ran")) == sorted(expected)


def test_a_program_is_found_on_the_path_of_its_moment(monkeypatch):
    Path("bin").mkdir()
    Path("bin/hostname").write_text("#!/bin/sh\ntouch ours\n")
    Path("bin/hostname").chmod(0o755)
    with Farm() as farm:
        farm.add(exe("hostname")).result()
        monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=os.pathsep)
        farm.add(exe("hostname"))
    assert Path("ours").exists()


def test_a_later_value_counts_in_a_resume_and_is_not_stored(monkeypatch):
    Path("post.sh").write_text("echo $MEMBER >> ran\n")

    def run(value, other):
        monkeypatch.setenv("MEMBER", "first")
        with Farm(state="state") as farm:
            farm.submit(abs, 1)
            monkeypatch.setenv("MEMBER", value)
            monkeypatch.setenv("UNNAMED", other)
            farm.add(exe("sh")["post.sh"])
            answer = farm.submit(lambda: current().add_child(lambda: os.environ["MEMBER"].upper()))
        return answer.result(), status("state")["reused"]

    assert [run("hunter2", "a"), run("hunter2", "b"), run("other", "b")] == [
        ("HUNTER2", 0),
        ("HUNTER2", 4),
        ("OTHER", 1),
    ]
    assert lines_of("ran") == ["hunter2", "other"]
    assert not any(b"hunter2" in path.read_bytes() for path in Path("state").iterdir() if path.is_file())


def test_under_a_launcher_a_second_farm_has_what_was_set_after_the_first(any_mpi):
    Path("cmds").write_text("echo $MEMBER >> ran; until [ $(wc -l < ran) = 2 ]; do sleep 0.05; done\n" * 2)
    Path("script.py").write_text(
        "import os\n"
        "from mpirun_kit.farm import Farm, run_files\n"
        "Farm().shutdown()\n"
        "os.environ['MEMBER'] = '7'\n"
        "assert run_files('cmds').returncode == 0\n"
    )
    any_mpi.run(any_mpi.tool("mpiexec"), "-n", 2, any_mpi.python, "script.py")
    assert lines_of("ran") == ["7", "7"]
