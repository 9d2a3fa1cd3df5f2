"""A command that runs as a part of something larger."""

import os

import pytest
from support.machines import lines_of

from mpirun_kit import ExitStatusException, MpirunKitError, Watch, checkrun, exe
from mpirun_kit.cluster.plugin_api.launcher import Request
from mpirun_kit.launch.stages import Embedding
from mpirun_kit.launch.supervisor import Supervisor

sh = exe("sh")["-c"]


def embedded(command, watch=None, **callbacks):
    embedding = Embedding({"PATH": os.environ["PATH"], "ONLY_THERE": "yes"}, **callbacks)
    supervisor = Supervisor(command, None, 60, watch, Request(), embedding)
    supervisor.start(capture=False, background=True)
    return supervisor


def test_it_has_its_own_environment_and_streams(capfd, monkeypatch):
    monkeypatch.setenv("ONLY_HERE", "yes")
    heard = []
    first = sh["cat; echo $ONLY_THERE/$ONLY_HERE; echo one >&2"]
    supervisor = embedded(first | sh["cat; echo two >&2"].err("errors"), on_output=lambda *said: heard.append(said))
    assert supervisor.done.wait(60) and supervisor.returncode == 0
    assert sorted(heard) == [(1, b"yes/\n"), (2, b"one\n")]
    assert lines_of("errors") == ["two"] and capfd.readouterr() == ("", "")


def test_verdicts_go_to_the_callback(capfd):
    verdicts = []
    supervisor = embedded(sh["sleep 60"], Watch(0.2, on_hang="kill"), on_verdict=lambda *said: verdicts.append(said))
    assert supervisor.done.wait(60)
    assert verdicts[-1][0] == "hung" and capfd.readouterr().err == ""


def test_errors_leave_out_the_values_of_variables():
    secret = exe("false").env(TOKEN="hunter2")
    with pytest.raises(ExitStatusException) as failed:
        checkrun(secret)
    with pytest.raises(MpirunKitError) as refused:
        secret.out("one").out("two")
    for error in (failed, refused):
        assert "TOKEN" in str(error.value) and "hunter2" not in str(error.value)
