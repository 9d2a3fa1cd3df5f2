import gc
import logging
import os
import pickle
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from support.machines import assert_nothing_left, lines_of, until

from mpirun_kit import (
    CommandTimeout,
    ExitStatusException,
    InvalidRunArgument,
    InvalidValue,
    checkrun,
    exe,
    run,
    runbg,
    runstr,
    waitprocs,
)

sh = exe("sh")["-c"]


def test_programs_that_cannot_run(capfd):
    Path("plain").write_text("echo hi\n")
    Path("dos").write_bytes(b"#!/bin/sh\r\necho hi\r\n")
    Path("dos").chmod(0o755)
    assert [run(exe(name)) for name in ("no-such", "./plain", "./dos", "/")] == [127, 126, 126, 126]
    messages = capfd.readouterr().err
    assert all(text in messages for text in ("no-such: not found", "chmod +x", "CRLF"))


def test_the_error_says_what_ran_and_survives_pickling():
    with pytest.raises(ExitStatusException, match=r"exe\('sh'\).*killed by SIGKILL") as caught:
        checkrun(sh["kill -9 $$"])
    assert pickle.loads(pickle.dumps(caught.value)).returncode == -9


def test_ret_replaces_the_accepted_statuses():
    with pytest.raises(ExitStatusException, match="Accepted"):
        checkrun(exe("true"), ret=[1])


def test_long_text_goes_in_and_out_whole():
    text = "é€" * 100_000
    assert runstr(exe("cat") << text) == text
    assert run(exe("true") << text) == 0


def test_unknown_keywords_and_bad_values_are_refused():
    for function in (run, checkrun, runstr, runbg):
        with pytest.raises(InvalidRunArgument, match="timeuot"):
            function(exe("true"), timeuot=1)
    with pytest.raises(InvalidRunArgument, match="allranks"):
        run(exe("true"), allranks=True)
    with pytest.raises(InvalidValue, match="10m"):
        run(exe("true"), timeout="1:30")


def test_a_mistake_spoils_no_file():
    Path("data").write_text("precious")
    for command, error in [
        ((exe("sort") < "data") > "./data", InvalidRunArgument),
        ((exe("cat") < "absent") > "data", FileNotFoundError),
        (exe("true").cd("absent") > "data", FileNotFoundError),
    ]:
        with pytest.raises(error):
            run(command)
    assert Path("data").read_text() == "precious"


def test_a_timeout_stops_orphans_and_processes_that_ignore_sigterm():
    with pytest.raises(CommandTimeout, match="timeout of 300 ms"):
        runstr(sh["(setsid sleep 300 &); trap '' TERM; env -i sleep 300"], timeout=0.3)
    assert_nothing_left(0.1)


def test_background_commands():
    slow, quick = runbg(sh["until [ -e go ]; do sleep 0.02; done; exit 3"]), runbg(exe("true"))
    assert quick.wait() == 0
    assert (waitprocs([slow, quick], timeout=0.05), slow.poll()) == (False, None)
    Path("go").touch()
    assert (waitprocs([slow, quick]), slow.returncode) == (True, 3)
    with runbg(exe("sleep")[300]) as sleeper:
        pass
    assert sleeper.returncode == -signal.SIGTERM
    with pytest.raises(CommandTimeout):
        runbg(exe("sleep")[300], timeout=0.1).wait()


def test_the_logger_hears_the_start_and_the_end(caplog):
    with caplog.at_level(logging.INFO):
        run(exe("false"), logger=logging.getLogger("job"))
    assert "Starting: exe('false')" in caplog.text
    assert "exited with status 1" in caplog.text


def test_nothing_leaks_and_threads_may_run_commands():
    run(exe("true"))
    gc.collect()  # an earlier test's garbage may hold descriptors
    before, handler, results = os.listdir("/proc/self/fd"), signal.getsignal(signal.SIGTERM), []
    thread = threading.Thread(target=lambda: results.append(runstr((exe("cat") << "x") | exe("cat"), timeout=60)))
    thread.start()
    thread.join()
    run(exe("no-such") | exe("cat") > "o")
    assert (results, os.listdir("/proc/self/fd"), signal.getsignal(signal.SIGTERM)) == (["x"], before, handler)


@pytest.mark.parametrize(
    ("prelude", "call", "number", "status"),
    [
        ("", "run(job)", signal.SIGTERM, -signal.SIGTERM),
        ("", "run(job, timeout=300)", signal.SIGINT, -signal.SIGINT),
        ("signal.signal(15, lambda *_: sys.exit(9))", "runstr(job)", signal.SIGTERM, 9),
        ("", "runbg(job); time.sleep(300)", signal.SIGKILL, -signal.SIGKILL),
    ],
)
def test_the_callers_end_is_the_commands_end(kit, prelude, call, number, status):
    code = f"""if 1:
        import signal, sys, time
        from mpirun_kit import *
        signal.signal(2, signal.default_int_handler)
        job = exe("sh")["-c", "sleep 300 & echo > started; wait"]
        {prelude}
        {call}"""
    with kit.start(kit.python, "-c", code) as caller:
        until(lambda: lines_of("started"))
        caller.send_signal(number)
        assert caller.wait(60) == status
    assert_nothing_left()


def test_an_interrupt_in_the_middle_of_a_start_leaves_nothing(monkeypatch):
    real = subprocess.Popen

    def interrupted(*arguments, **options):
        unclaimed.append(real(*arguments, **options))
        raise KeyboardInterrupt

    unclaimed = []
    monkeypatch.setattr(subprocess, "Popen", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(exe("sleep")[300])
    assert unclaimed[0].wait(30) == -signal.SIGTERM


def test_a_command_in_another_directory_has_that_as_its_pwd(monkeypatch):
    monkeypatch.setenv("PWD", os.getcwd())
    assert runstr(exe("printenv")["PWD"].cd("/usr")) == "/usr\n"
