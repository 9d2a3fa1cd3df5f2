import json
import os
import threading
import time
from pathlib import Path

import pytest
from support.machines import lines_of

from mpirun_kit import StateError
from mpirun_kit.farm import Farm, run_files, status
from mpirun_kit.farm.state import journal
from mpirun_kit.farm.state.journal import Journal


def finished_run():
    Path("cmds").write_text("".join(f"echo {n} é >> ran\n" for n in range(3)))
    run_files("cmds", state="state", slots=1)
    os.unlink("ran")
    return Path("state/journal.jsonl").read_bytes()


@pytest.mark.slow
def test_a_journal_cut_at_any_byte_opens_with_what_was_whole():
    data = finished_run()
    for size in range(len(data) + 1):
        Path("state/journal.jsonl").write_bytes(data[:size])
        done = data[: data.rfind(b"\n", 0, size) + 1].count(b'"state":"done"')
        assert status("state")["done"] == done
        journal = Journal("state")
        journal.close()
        assert len(journal.past.finished) == done
        assert status("state")["outcome"] == "died"


def test_a_cut_journal_resumes():
    data = finished_run()
    Path("state/journal.jsonl").write_bytes(data[: data.rfind(b'"state":"done"')])
    assert run_files("cmds", state="state").reused == 2
    assert lines_of("ran") == ["2 é"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"type":"add"', b'"type:"add"', "line 3 is damaged"),
        (b'"version":4', b'"version":5', "version 5"),
        (b"journal", b"diary", "not a farm's"),
    ],
)
def test_other_damage_is_reported_and_nothing_is_changed(old, new, message):
    damaged = finished_run().replace(old, new, 1)
    Path("state/journal.jsonl").write_bytes(damaged)
    for action in (lambda: status("state"), lambda: run_files("cmds", state="state")):
        with pytest.raises(StateError, match=message):
            action()
    assert (Path("state/journal.jsonl").read_bytes(), lines_of("ran")) == (damaged, [])


def test_a_journal_that_an_editor_has_saved_still_opens():
    data = finished_run()
    Path("state/journal.jsonl").write_bytes(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") + b"\r\n")
    assert run_files("cmds", state="state").reused == 3


def test_an_owner_on_another_host_is_believed_only_while_it_beats(monkeypatch):
    monkeypatch.setattr(journal, "STALE", 2.0)
    Path("state").mkdir()
    Path("state/owner.1").write_text(json.dumps({"host": "far", "pid": 1, "machine": "another"}))
    stop = threading.Event()

    def beat():
        while not stop.wait(0.05):
            os.utime("state/owner.1")

    (thread := threading.Thread(target=beat)).start()
    try:
        with pytest.raises(StateError, match="in use by process 1 on far"):
            Journal("state")
    finally:
        stop.set()
        thread.join()
    Journal("state").close()


def test_a_farm_that_was_taken_over_writes_no_more(monkeypatch):
    monkeypatch.setattr(journal, "BEAT", 0.01)
    with pytest.raises(StateError, match="taken over"), Farm("state") as farm:
        Path("state/owner.2").touch()
        time.sleep(0.05)
        farm.submit(abs, 1)
    assert '"add"' not in Path("state/journal.jsonl").read_text()
