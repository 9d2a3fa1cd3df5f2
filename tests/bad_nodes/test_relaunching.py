"""What is launched again and what is not, and the record of each attempt."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from support.machines import ROOT, Lab, execute, lines_of, until

from mpirun_kit import ExitStatusException, JobHung, Watch, checkrun, exe, mpi, mpirun, plugin, run, runbg, runstr
from mpirun_kit.cli.main import main
from mpirun_kit.errors import InvalidRunArgument, InvalidValue

HANGS_ONCE = "cat; echo attempt; echo said >&2; [ -e again ] || { touch again; sleep 99; }"
NOTE = "echo $MPIRUN_KIT_ATTEMPT,$MPIRUN_KIT_CAUSE,$MPIRUN_KIT_HOST >> prepared"


def watch():
    return Watch(1.5, on_hang="kill")


def records():
    return [json.loads(line) for line in lines_of("record")]


def test_one_hang_is_relaunched_with_its_input_and_keeps_its_output(hydra):
    Path("in").write_text("namelist\n")
    with open("in") as source:
        job = mpirun(mpi("sh")["-c", HANGS_ONCE]).inp(source).out("out").err("err")
        assert checkrun(job, watch=watch(), relaunch=2, prepare=NOTE, record="record") == 0
    assert [line for line in lines_of("out") if line in ("namelist", "attempt")] == ["namelist", "attempt"] * 2
    assert (lines_of("err").count("said"), lines_of("prepared")) == (2, ["2,hang,"])
    assert [(each["attempt"], each["failure"] and each["failure"]["cause"]) for each in records()] == [
        (1, "hang"),
        (2, None),
    ]


@pytest.mark.slow
def test_a_piped_input_reaches_each_attempt(kit):
    policy = "--watch=1.5", "--on-hang=kill", "--relaunch=1", "--prepare=true"
    assert kit.cli("run", *policy, "sh", "-c", HANGS_ONCE, input="namelist\n").stdout.count("namelist\n") == 2


@pytest.mark.slow
def test_a_second_hang_is_not_relaunched(hydra, capfd):
    heard = []
    with pytest.raises(JobHung):
        runstr(
            mpirun(mpi("sleep")[99]) << "",
            watch=watch(),
            relaunch=5,
            prepare=lambda: heard.append(os.environ["MPIRUN_KIT_CAUSE"]),
        )
    assert (heard, "MPIRUN_KIT_CAUSE" in os.environ) == (["hang"], False)
    assert "Not relaunched: it has hung twice" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prepare", "left", "text"),
    [
        ("exit 3", 999, "prepare= exited with status 3"),
        (exe("false"), 999, "prepare= exited with status 1"),
        (lambda: False, 999, "prepare= returned False"),
        (lambda: run(exe("false")), 999, "prepare= returned 1"),
        (lambda: 1 / 0, 999, "prepare= raised ZeroDivisionError"),
        (NOTE, 50, "too little time is left"),
    ],
)
def test_a_relaunch_is_refused(hydra, capfd, monkeypatch, prepare, left, text):
    monkeypatch.setenv("MPIRUN_KIT_END_TIME", str(time.time() + left))
    with pytest.raises(JobHung):
        checkrun(
            mpirun(mpi("sleep")[99]) << "",
            watch=Watch(0.5, on_hang="kill"),
            relaunch=1,
            prepare=prepare,
            record="record",
        )
    assert (len(records()), f"Not relaunched: {text}" in capfd.readouterr().err) == (1, True)


@pytest.mark.parametrize(
    ("job", "options", "text"),
    [
        (mpi("true"), {"relaunch": 1}, "relaunch= needs prepare="),
        (mpi("true"), {"prepare": "true"}, "Say how many with relaunch="),
        (mpi("true"), {"relaunch": 1, "prepare": lambda attempt: attempt}, "a function of no argument"),
        (mpi("true"), {"relaunch": -1, "prepare": "true"}, "whole number"),
        (mpirun(mpi("true")) | exe("cat"), {"relaunch": 1, "prepare": "true"}, "for one MPI launch"),
        (exe("true"), {"screen": True}, "screen= is for a launch"),
        (mpi("true"), {"record": "no/such"}, "cannot be recorded in"),
    ],
)
def test_what_could_not_be_honoured_is_refused_at_once(hydra, job, options, text):
    with pytest.raises((InvalidRunArgument, InvalidValue), match=text):
        checkrun(job, **options)


def test_the_background_takes_no_relaunch():
    with pytest.raises(InvalidRunArgument, match=r"runbg\(\) has no keyword prepare="):
        runbg(mpi("true"), relaunch=1, prepare="true")


def relaunching(kit, model):
    return f"{kit.tool('mpirun-kit')} run --relaunch 2 --prepare '{NOTE}' --record record -n 2 --ppn 1 sh -c '{model}'"


@pytest.mark.parametrize("model", ["exit 17", "echo x > /dev/full || exit 17"])
def test_the_models_own_error_costs_no_node_and_no_relaunch(lab, kit, model):
    after = f"{kit.tool('mpirun-kit')} run -n 3 --ppn 1 true"
    status, log = lab.outcome(lab.sbatch(kit, f"{relaunching(kit, model)}\n{after}"))
    [record] = records()
    assert (status, record["status"], record["failure"]["cause"], lines_of("prepared")) == (0, 17, "exit status", []), (
        log
    )
    assert "Not relaunched: the screen blames none of the nodes." in log


@pytest.mark.slow
def test_a_full_disk_costs_no_node_and_no_relaunch(kit):
    os.mkdir("full")
    execute(["mount", "-t", "tmpfs", "-o", "size=64k", "full", "full"])
    try:
        with Lab() as lab:
            lab.up()
            launch = relaunching(kit, "cat /dev/zero > out.$SLURM_PROCID").replace("record record", "record ../record")
            commands = f"(cd full; {launch})\n{kit.tool('mpirun-kit')} run -n 3 --ppn 1 true"
            status, log = lab.outcome(lab.sbatch(kit, commands))
    finally:
        execute(["umount", "--lazy", "full"])
    assert (status, len(records()), "Not relaunched: the screen blames none" in log) == (0, 1, True), log


def test_a_launcher_that_cannot_start_costs_no_node_and_no_relaunch(pals, capfd):
    (pals / "mpiexec").write_text("#!/bin/sh\necho mpiexec version 1.8.0\nexit 1\n")
    with pytest.raises(ExitStatusException):
        checkrun(mpirun(mpi("true").rpn(1) * 2) << "", relaunch=2, prepare=NOTE, record="record")
    assert (len(records()), lines_of("prepared"), os.listdir(os.environ["MPIRUN_KIT_CLAIMS"])) == (1, [], [])


@pytest.mark.parametrize(("nodes", "expected"), [(3, 0), (2, 9)])
def test_a_failure_on_a_node_that_fails_the_screen_moves_to_a_spare(lab, kit, nodes, expected):
    Path("site.yaml").write_text('node_test: test "$(uname -n)" != n2\n')
    launch = relaunching(kit, "[ $(uname -n) != n2 ] || exit 9; sleep 1")
    status, log = lab.outcome(
        lab.sbatch(kit, launch, f"-N{nodes}", "--exclusive", env={"MPIRUN_KIT_SITE": "site.yaml"})
    )
    assert status == expected, log
    if expected:
        assert "Not relaunched: the job has no spare for n2." in log
    else:
        assert (lines_of("prepared"), records()[1]["hosts"]) == (["2,exit status,n2"], ["n1", "n3"])
        assert records()[1]["avoided"] == {"n2": "the site's node_test exited with status 1"}


def test_the_record_and_the_hook_have_the_same_facts(hydra, own_plugins, monkeypatch):
    heard = []

    class Listener:
        @plugin.hookimpl
        def mpirun_kit_event(self, event):
            heard.extend([event.facts] if event.facts else [])

    plugin.register(Listener())
    Path("record").write_text('{"version": 1, "jo')
    monkeypatch.setenv("MPIRUN_KIT_RECORD", "record")
    checkrun(exe("true"))
    checkrun(mpi("true") + mpi("sleep")[0.1])
    [facts] = heard
    assert json.loads(lines_of("record")[1]) == facts
    sample = json.loads(lines_of(ROOT / "tests/data/launches_v1.jsonl")[0])
    assert (facts.keys(), facts["programs"]["sleep"].keys()) == (sample.keys(), sample["programs"]["./model"].keys())
    assert (facts["status"], facts["failure"], facts["hosts"]) == (0, None, [os.uname().nodename])
    assert (facts["programs"]["sleep"]["measured_ranks"], facts["seconds"] > 0.1) == (1, True)


def test_a_launch_that_is_told_to_end_is_recorded_and_not_relaunched(kit):
    words = "run", "--relaunch=1", "--prepare=touch prepared", "--record=record", "sh", "-c", "touch up; sleep 99"
    with kit.start(kit.tool("mpirun-kit"), *words) as process:
        until(Path("up").exists)
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM
    assert ([bool(each["status"]) for each in records()], Path("prepared").exists()) == ([True], False)


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n")])
def test_the_records_of_many_jobs_name_the_node_that_recurs(capsys, saved):
    Path("record").write_bytes(saved((ROOT / "tests/data/launches_v1.jsonl").read_text()).encode())
    assert main(["suspects", "record"]) == 0
    assert capsys.readouterr() == (
        "  n2  failed first in 2 of its 3 jobs  frozen node, lost node\n"
        "  n1  failed first in 1 of its 3 jobs  exit status\n"
        "To leave out those that recur: --exclude n2\n",
        "",
    )


def test_a_damaged_record_is_named(capsys):
    shutil.copy(ROOT / "tests/data/launches_v1.jsonl", "record")
    with open("record", "a") as file:
        file.write('{"version": 1, "jo\n[]\n')
    assert main(["suspects", "record"]) == 0
    assert "2 lines cannot be read, the first being line 6" in capsys.readouterr().err
    Path("log").write_text("step 1\n")
    assert main(["suspects", "log"]) == 2
    assert "log holds no record of a launch" in capsys.readouterr().err
