"""What earlier releases stored must open whole, and its finished work must be reused."""

import importlib
import json
import os
import pickle
import re
import shutil
import sys
from pathlib import Path

import cloudpickle
import pytest
from support.machines import ROOT, lines_of, needs

from mpirun_kit.farm import results, run_files, status
from mpirun_kit.farm.upgrade.old_digests import digested_as
from mpirun_kit.farm.wire import old_names
from mpirun_kit.farm.wire.blobs import loads

SAMPLES = ROOT / "tests/data"
SAME_PYTHON = sys.version_info[:2] == (3, 11)  # functions and children are stored for one version


@pytest.mark.parametrize(("old", "new"), old_names.NEW_PATHS.items(), ids=lambda path: path[1])
def test_each_old_path_leads_to_the_place_that_defines_it(old, new):
    found = old_names.find(*old)
    assert (found.__module__, found.__qualname__) == new
    assert digested_as(found) == old


@pytest.mark.parametrize(("old", "new"), old_names.SINCE_0_2.items())
def test_each_path_of_0_2_leads_to_the_place_that_defines_it(old, new):
    (module, _, name), (home, _, renamed) = (f"mpirun_kit.{path}".partition(":") for path in (old, new))
    defined = {key: value for key, value in vars(importlib.import_module(home)).items() if callable(value)}
    name = name or next(key for key, value in defined.items() if value.__module__ == home)
    assert loads(f"c{module}\n{name}\n.".encode()) is defined[renamed or name]
    assert defined[renamed or name].__module__ == home


def test_a_stored_function_may_list_a_module_that_has_gone():
    class Gone:
        def __reduce__(self):
            return cloudpickle.cloudpickle.subimport, ("mpirun_kit.farm.gone",)

    assert loads(pickle.dumps([Gone(), 7], 5)) == [None, 7]


def test_version_1_of_a_command_farm_opens_whole(kit):
    shutil.copytree(SAMPLES / "state_v1/commands", ".", dirs_exist_ok=True)
    assert [status("state")[name] for name in ("done", "failed", "pending")] == [3, 1, 0]
    assert kit.cli("status", "state", "--output", 1).stdout == "first\n"
    assert run_files("cmds", state="state").reused == 3


def test_version_1_of_a_function_farm_opens_whole(kit, monkeypatch):
    shutil.copytree(SAMPLES / "state_v1/functions", ".", dirs_exist_ok=True)
    with monkeypatch.context() as patch:
        patch.delattr(pickle, "loads")
        assert [status("state")[name] for name in ("done", "failed", "skipped")] == [8, 1, 1]
    kit.cli("report", "state", "-o", "report.html")
    assert kit.run(kit.python, "script.py").stdout == "3 2000 [1, 2, 3] 3\n"
    assert status("state")["reused"] == (8 if SAME_PYTHON else 5)


@pytest.mark.skipif(not SAME_PYTHON, reason="the sample's functions were stored by Python 3.11")
def test_only_what_failed_in_a_stored_graph_runs_again(any_mpi):
    shutil.copytree(SAMPLES / "state_v1/rich", ".", dirs_exist_ok=True)
    Path("open").touch()
    env = {"CASE": os.getcwd(), "MPIRUN_KIT_SCRATCH": os.getcwd()}
    printed = any_mpi.run(any_mpi.python, "script.py", env=env).stdout
    assert printed == "[0, 1, 4] [Point(x=1, y=4), ('shell#1', 1), 0, 10]\n"
    assert sorted(lines_of("ran")) == ["late", "late mpi"]
    assert [status("state")[name] for name in ("reused", "done", "failed")] == [10, 13, 0]


@pytest.mark.skipif(not SAME_PYTHON, reason="the sample's functions were stored by Python 3.11")
def test_only_what_was_forgotten_in_version_2_runs_again(kit):
    shutil.copytree(SAMPLES / "state_v2/functions", ".", dirs_exist_ok=True)
    os.utime("in.txt", (1_700_000_000, 1_700_000_000))  # git keeps no times
    printed = kit.run(kit.python, "script.py").stdout
    assert printed == "[70000, 70000] [{'b': 2, 'a': 1}, None, 'in.txt', 1, 0] [{'y': 1, 'x': 2}, 3]\n"
    assert lines_of("ran") == ["forgotten"]
    assert [status("state")[name] for name in ("reused", "done", "run")] == [10, 11, 3]


@pytest.mark.skipif(not SAME_PYTHON, reason="the sample's functions were stored by Python 3.11")
def test_every_public_name_in_version_2_is_read_and_only_what_failed_runs_again(any_mpi):
    shutil.copytree(SAMPLES / "state_v2/rich", ".", dirs_exist_ok=True)
    for name, nanoseconds in (("in.txt", 1_700_000_000 * 10**9), ("out.txt", 1_798_539_641_882_831_028)):
        os.utime(name, ns=(nanoseconds, nanoseconds))
    Path("open").touch()
    env = {"CASE": os.getcwd(), "MPIRUN_KIT_SCRATCH": os.getcwd()}
    assert any_mpi.run(any_mpi.python, "script.py", env=env).stdout.splitlines() == [
        "[] [Point(x=0, y=0), Point(x=2, y=1)] [70000] 70000 7",
        "True True",
        "1 exit status 3600.0 unknown hydra 4 log",
        "pbs_cray_intel 2 ['mpiexec', '--hostfile', '/tmp/case/.mpirun_kit.aabec901149740c9/hosts'] True True",
        "True True",
    ]
    late = ["late command", "late follow-on", "late job", "late large", "late mpi", "late names"]
    assert sorted(lines_of("ran")) == late
    assert [status("state")[name] for name in ("reused", "done", "failed")] == [15, 21, 0]
    any_mpi.run(any_mpi.python, "script.py", env=env)
    assert sorted(lines_of("ran")) == late


def test_a_call_that_cannot_be_compared_does_not_take_the_result_at_its_position_in_version_2(kit):
    shutil.copytree(SAMPLES / "state_v2/functions", ".", dirs_exist_ok=True)
    script = Path("script.py").read_text()
    Path("script.py").write_text(script.replace('"large", large)', '"large", {"a": 1}.keys())'))
    assert kit.run(kit.python, "script.py").stdout.startswith("[70000, 1] ")


def test_a_line_of_version_2_is_kept_after_an_earlier_one_has_run_again(capfd):
    shutil.copytree(SAMPLES / "state_v2/commands", ".", dirs_exist_ok=True)
    Path("open").touch()
    Path("cmds").write_text("echo new >> ran\n" + Path("cmds").read_text())
    for warnings in (1, 0):
        run_files("cmds", state="state")
        assert sorted(lines_of("ran")) == ["late", "new"]
        assert capfd.readouterr().err.count("has no fingerprint, so it is kept") == warnings


def test_only_the_failed_line_of_version_2_runs_again():
    shutil.copytree(SAMPLES / "state_v2/commands", ".", dirs_exist_ok=True)
    Path("open").touch()
    assert run_files("cmds", state="state").reused == 7
    assert run_files("cmds", state="state").reused == 8
    assert lines_of("ran") == ["late"]


def test_lines_of_version_3_are_reused_until_their_script_changes(monkeypatch):
    shutil.copytree(SAMPLES / "state_v3/commands", ".", dirs_exist_ok=True)
    monkeypatch.setenv("PDY", "20261225")
    Path("open").touch()
    assert run_files("cmds", state="state").reused == 4
    assert lines_of("ran") == ["late"]
    Path("post.sh").write_text("#!/bin/sh\necho mended $1 >> ran\n")
    run_files("cmds", state="state")
    assert sorted(lines_of("ran")) == ["late", "mended a", "mended b"]


@pytest.mark.skipif(not SAME_PYTHON, reason="the sample's functions were stored by Python 3.11")
def test_only_what_failed_in_version_3_runs_again(kit):
    shutil.copytree(SAMPLES / "state_v3/functions", ".", dirs_exist_ok=True)
    assert {each.name: each.value for each in results("state")}["member(kappa=2)"] == 4
    Path("open").touch()
    assert kit.run(kit.python, "script.py").stdout == "[2, 4] 70000 in.txt 6\n"
    assert lines_of("ran") == ["late"]


# Every field that format 3 writes, by record.
FIELDS = {
    "journal": "version",
    "run": "time host command home format",
    "nodes": "time slots token",
    "add": "id key name digest file line after parent follows map kind memory number has_own_key is_command was writes"
    " until basis",
    "basis": "number parts",
    "begin": "id since was basis inputs outputs",
    "keep": "id was basis is_newer inputs outputs since",
    "same": "id count",
    "reuse": "id count",
    "more": "id count reused cancelled digests names known",
    "start": "id node slot time places",
    "end": "id state end start node slot places status error tail value family peak cpu inputs rewritten cause waited"
    " basis outputs since",
    "items": "id end start node slot indexes sizes digests values error tail peak cpu is_kept",
    "output": "id at size",
    "note": "time kind message id host verdict",
    "forget": "time keys items old_items",
    "close": "time outcome",
}
CHOICES = {
    "end.state": "done failed skipped cancelled retry interrupted",
    "end.waited": "file memory",
    "note.kind": "log warning verdict retry rerun relaunch node_lost stopped",
    "close.outcome": "finished stopped",
}
# The forms of data, of a declared file's stamp, and of each part of a fingerprint.
FORMS = {
    "data": "inline extent pieces",
    "inputs": "small large special folder",
    "outputs": "absent small folder",
    "its code": "text incomparable",
    "the code that its key vouches for": "text",
    "the shared data or setup": "text",
    "the module": "text empty small",
    "a setting of the module": "text",
    "the package": "text",
    "the variable": "text empty",
    "the program": "small large system",
    "the script": "small text empty",
    "the file": "small large",
    "the function": "text",
    "its directory": "paths identity",
    "its directory entered": "identity",
    "its shell": "text",
    "what its file has set": "text empty",
}
NAMED_PART = re.compile(r"(a setting of the module|the (?:module|package|variable|program|script|file|function)) .+")


def form_of(stamp):
    match stamp:
        case [str(text)]:
            return {"": "empty", "?": "incomparable", "system": "system"}.get(text, "text")
        case [int(), int(), str(content)]:
            return {"": "large", "special": "special"}.get(content, "small")
    return {0: "absent", 2: "paths", 5: "folder", 6: "identity"}[len(stamp)]


def kinds_in(record):
    kind = record.pop("type")
    for field, value in record.items():
        yield kind, field
        if f"{kind}.{field}" in CHOICES:
            yield f"{kind}.{field}", value
        elif field in ("value", "family", "values", "digests", "names"):
            yield "data", {str: "inline", list: "extent", dict: "pieces"}[type(value)]
        elif field in ("inputs", "outputs"):
            yield from ((field, form_of(stamp)) for stamp in value.values())
        elif field == "parts":
            for name, stamp in value.items():
                part = "its directory entered" if name.startswith("its directory ") else NAMED_PART.sub(r"\1", name)
                yield part, form_of(stamp)


def test_the_samples_of_version_3_hold_every_kind_of_record_and_part():
    found = set()
    for journal in SAMPLES.glob("state_v3/*/state/journal.jsonl"):
        is_older = False
        for record in map(json.loads, lines_of(journal)):
            is_older = "format" not in record if record["type"] == "run" else is_older
            if not is_older or record["type"] == "forget":
                found.update(kinds_in(record))
    assert found == {(name, word) for name, words in (FIELDS | CHOICES | FORMS).items() for word in words.split()}


@pytest.fixture
def sample(monkeypatch):
    """Copies a sample of version 3 here, with the variables and the large file that its runs had."""

    def copy(name):
        shutil.copytree(SAMPLES / "state_v3" / name, ".", dirs_exist_ok=True)
        monkeypatch.setenv("PDY", "20261225")
        monkeypatch.setenv("BASH_FUNC_announce%%", '() {  echo "$1" >> ran\n}')
        monkeypatch.delenv("UNSET", raising=False)
        Path("large.bin").write_text("#!/bin/sh\nexit\n")
        os.truncate("large.bin", 5 << 20)
        os.chmod("large.bin", 0o755)
        os.utime("large.bin", (1_700_000_000, 1_700_000_000))
        Path("open").touch()

    return copy


# The number of runs. Then the last one's tasks that are done, failed and skipped, and its results.
COUNTS = {
    "commands": (1, 4, 1, 0, 3),
    "functions": (1, 7, 1, 0, 7),
    "lines": (6, 14, 1, 2, 13),
    "graph": (3, 95, 3, 1, 94),
    "stopped": (1, 1, 0, 0, 1),
    "nodes": (1, 6, 0, 0, 6),
    "upgraded": (3, 11, 0, 0, 11),
}


@pytest.mark.parametrize("name", sorted(path.parent.name for path in SAMPLES.glob("state_v3/*/state")))
def test_a_sample_of_version_3_opens_whole(kit, sample, name):
    sample(name)
    counts = [status("state")[each] for each in ("run", "done", "failed", "skipped")]
    assert (*counts, len([each.value for each in results("state")])) == COUNTS[name]
    for run in range(1, counts[0] + 1):
        kit.cli("report", "state", "--run", run, "-o", "report.html")


def run_lines(file="cmds"):
    return run_files(file, state="state", threads=1, retries=1)


def test_only_the_unfinished_lines_of_version_3_run(kit, sample):
    sample("lines")
    assert kit.cli("status", "state", "--output", 8).stdout == "dt = 60\n"
    for _ in range(2):
        assert run_lines().returncode == 0
        assert lines_of("ran") == ["late", "skipped"]


def test_a_line_of_version_3_whose_product_was_overwritten_is_void(sample):
    sample("lines")
    assert (run_lines("second").reused, run_lines("first").reused) == (1, 1)
    assert lines_of("ran") == ["first"]


def append(path, text):
    with open(path, "a") as file:
        print(text, file=file)


@pytest.mark.parametrize(
    ("name", "value", "again"),
    [
        ("post.sh", "true", "post a 20261225"),
        ("local.sh", "true", "post a 20261225"),
        ("plot.sh", "true", "plot again"),
        ("namelist", "dx = 1", "small"),
        ("PDY", "20261226", "post a 20261226"),
        ("UNSET", "set", "post a 20261225 set"),
        ("BASH_FUNC_announce%%", '() {  echo "$1" anew >> ran\n}', "exported anew"),
    ],
)
def test_a_change_since_version_3_repeats_its_line_and_those_after_the_wait(sample, monkeypatch, name, value, again):
    sample("lines")
    (append if name.islower() else monkeypatch.setenv)(name, value)
    run_lines()
    assert sorted(lines_of("ran")) == sorted([again, "inside", "late", "skipped"])


UNFINISHED = ["item1", "item3", "late", "late_item", "late_mpi", "skipped"]
NEVER_REUSED = ["asker", "incomparable"]


@pytest.mark.skipif(not SAME_PYTHON, reason="the sample's functions were stored by Python 3.11")
def test_only_the_unfinished_tasks_of_a_graph_of_version_3_run(any_mpi, sample):
    sample("graph")
    for expected in (UNFINISHED + NEVER_REUSED, NEVER_REUSED):
        printed = any_mpi.run(any_mpi.python, "script.py").stdout
        assert printed == "[(60, 2, '20261225', 7, 7), 3, 4, 3, True, 'f006', 2485] 5\n"
        assert sorted(lines_of("ran")) == sorted(expected)
        os.remove("ran")


@pytest.mark.skipif(not SAME_PYTHON, reason="the sample's functions were stored by Python 3.11")
@pytest.mark.parametrize(
    ("path", "text", "again"),
    [
        ("params.py", "DX = 1", ["model", "module 30 20261225", "script 30 20261225"]),
        ("tool.py", "DX = 1", ["module 30 20261225", "script 30 20261225"]),
        ("model.sh", "true", ["mpi"]),
        ("obs/c", "3", ["analyse"]),
        ("half.txt", "edited", ["second_try"]),
    ],
)
def test_a_change_since_version_3_repeats_the_tasks_that_it_touches(any_mpi, sample, path, text, again):
    needs("/usr/bin/python3")
    sample("graph")
    append(path, text)
    any_mpi.run(any_mpi.python, "script.py")
    assert sorted(lines_of("ran")) == sorted(UNFINISHED + NEVER_REUSED + again)


@pytest.mark.skipif(not SAME_PYTHON, reason="the sample's functions were stored by Python 3.11")
@pytest.mark.parametrize(("name", "ran"), [("stopped", ["item1", "item2", "slow", "task"]), ("upgraded", [])])
def test_a_stopped_or_upgraded_farm_of_version_3_goes_on(kit, sample, name, ran):
    sample(name)
    kit.run(kit.python, "script.py")
    assert sorted(lines_of("ran")) == ran
    assert status("state")["reused"] == status("state")["done"] - len(ran)


def test_a_killed_farm_of_version_3_that_lost_a_node_goes_on(sample):
    sample("nodes")
    Path("go").touch()
    Path("go2").touch()
    assert run_files("cmds", state="state").reused == 6
    assert lines_of("ran") == ["6"]


@pytest.mark.parametrize(
    ("edited", "again"),
    [
        ("notes", []),
        ("config", ["post", "gather", "product", "clear"]),
        ("local.sh", ["post"]),
        ("obs/c.dat", ["gather", "product", "clear"]),
        ("product", ["gather", "product", "clear"]),
    ],
)
def test_lines_of_version_4_are_judged_by_the_files_that_they_used(monkeypatch, edited, again):
    shutil.copytree(SAMPLES / "state_v4/lines", ".", dirs_exist_ok=True)
    monkeypatch.setenv("PDY", "20261225")
    assert [status("state")[name] for name in ("run", "done", "failed")] == [3, 8, 1]
    Path("open").touch()
    append(edited, "DT=30")
    assert run_files("cmds", state="state", slots=1).returncode == 0
    assert (sorted(lines_of("ran")), lines_of(".late.unfinished")) == (sorted([*again, "late"]), ["half"])


@pytest.mark.skipif(not SAME_PYTHON, reason="the sample's functions were stored by Python 3.11")
@pytest.mark.parametrize(("edited", "again"), [("notes", "c"), ("b.txt", "bc"), ("table", "abc")])
def test_items_of_version_4_are_judged_by_the_files_that_they_used(kit, edited, again):
    shutil.copytree(SAMPLES / "state_v4/functions", ".", dirs_exist_ok=True)
    assert [each.value for each in results("state")] == [["a", "x"], ["b", "x"]]
    Path("open").touch()
    append(edited, "more")
    kit.run(kit.python, "script.py")
    assert sorted(lines_of("ran")) == list(again)


@pytest.mark.skipif(not SAME_PYTHON, reason="the sample's functions were stored by Python 3.11")
def test_items_of_version_4_are_known_by_their_arguments(kit):
    shutil.copytree(SAMPLES / "state_v4/items", ".", dirs_exist_ok=True)
    os.utime("f6", ns=(1_798_897_984_312_673_165,) * 2)
    assert [each.name for each in results("state")] == ["hour(number=0, kind='f')", "hour(number=12, kind='f')"]
    Path("open").touch()
    kit.run(kit.python, "script.py")
    assert [lines_of(name) for name in ("f0", "f6", "f12", ".f6.unfinished")] == [["0"], ["6"], ["12"], ["6"]]
