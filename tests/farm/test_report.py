"""The report, in a real browser, and the CSV."""

import csv
import html.parser
import os
import re
import shutil
import time
from pathlib import Path

import pytest
from support.farms import SILENCE, notes
from support.machines import ROOT, execute, lines_of, needs, until

from mpirun_kit import exe
from mpirun_kit.farm import Farm, run_files
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.journal import Journal

SCREENSHOT = os.environ.get("MPIRUN_KIT_TEST_SCREENSHOT")
MARKUP = '</title></pre></code><script>document.title="ran"</script><img src=x> &amp;'


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.classes, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.classes.append(dict(attributes).get("class"))

    def handle_data(self, data):
        self.text += data + " "


def browse(*options):
    needs("chromium")
    quiet = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
    words = ["chromium", "--headless", "--disable-gpu", *quiet.split(), f"--user-data-dir={os.getcwd()}/profile"]
    words += ["--no-sandbox"] * (os.geteuid() == 0)
    return execute([*words, *options, Path("report.html").absolute().as_uri()]).stdout


def report(kit):
    kit.cli("report", "state", "-o", "report.html")
    return Page(Path("report.html").read_text())


def test_a_failure_a_retry_and_a_lost_node(any_mpi, lab):
    lines = [f"./post f{hour:03} {0.6 + hour * 7 % 11 / 10:.1f}" for hour in range(0, 180, 3)]
    script = """#!/bin/sh
        sleep $2; echo $1 >> ran
        [ $1 = f177 ] && until [ -e go ]; do sleep 0.2; done
        [ $1 = f012 ] && { echo "f012: corrupt GRIB record 17"; exit 9; }
        [ $1 = f036 ] && mkdir seen 2> /dev/null && { echo "f036: input has not arrived"; exit 1; }
        exit 0"""
    Path("post").write_text(script)
    Path("post").chmod(0o755)
    Path("cmdfile").write_text("\n".join(lines))
    command = f"{any_mpi.tool('mpirun-kit')} farm cmdfile --state state -j 9 --retries 1"
    job = lab.sbatch(any_mpi, command, env={"MPIRUN_KIT_SILENCE": SILENCE, "MPIRUN_KIT_SITE": "none"})
    until(lambda: '"state":"retry"' in "".join(lines_of("state/journal.jsonl")) and len(lines_of("ran")) > 24, 90)
    lab.kill("n3")
    until(lambda: notes("node_lost"), 90)
    Path("go").touch()
    code, log = lab.outcome(job)
    assert code == 1, log
    if SCREENSHOT:
        journal = Path("state/journal.jsonl")
        journal.write_text(journal.read_text().replace(any_mpi.tool("mpirun-kit"), "mpirun-kit"))
    report(any_mpi)
    page = Page(browse("--dump-dom"))
    assert {"mark failed", "mark retry", "event node_lost", "gone"} <= set(page.classes)
    for text in ("1 failed", "1 node lost", "n3 lost", "corrupt GRIB record 17", "Critical path", "Slowest tasks"):
        assert text in page.text
    browse("--screenshot=report.png", "--window-size=1200,1000", "--hide-scrollbars")
    assert Path("report.png").stat().st_size > 20_000  # a blank page takes a fifth of that
    if SCREENSHOT:
        shutil.copy("report.png", ROOT / SCREENSHOT)


def test_users_text_stays_text(kit):
    Path("<b>cmds").write_bytes(f"echo '{MARKUP}' \xff; false\n".encode("latin-1"))
    run_files("<b>cmds", state="state", retries=1)
    report(kit)
    page = Page(browse("--dump-dom"))
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert MARKUP in page.text
    assert "<b>cmds:1" in page.text


def test_the_critical_path_follows_what_was_waited_for(kit):
    with Farm("state", slots=2) as farm:
        slow = farm.add(exe("sh")["-c", "until [ -e go ]; do sleep 0.05; done; sleep 0.5"], key="slow")
        quick = farm.add(exe("true"), key="quick")
        farm.add(abs, 1, after=[slow, quick], key="last")
        quick.result()
        Path("go").touch()
    path = re.search(r"Critical path(.*)Slowest tasks", report(kit).text, re.DOTALL)[1]
    assert re.search(r"slow.*the start of the run.*last.*a task that it needs", path)
    assert "quick" not in path


def test_a_running_farm_and_an_empty_one(kit):
    with Farm("state", slots=1) as farm:
        assert "Nothing ran" in report(kit).text
        farm.add(exe("sh")["-c", "until [ -e go ]; do sleep 0.05; done"])
        try:
            until(lambda: "bar running critical" in report(kit).classes)
        finally:
            Path("go").touch()


def test_the_retry_of_an_item_is_shown(kit):
    def fails_once(name):
        if not os.path.exists(name):
            Path(name).touch()
            raise ValueError("the first try")

    with Farm("state", slots=1) as farm:
        farm.options(retries=1).map(fails_once, ["tried"])
    page = report(kit)
    assert ("1 retried" in page.text, "item 0 raised ValueError: the first try" in page.text) == (True, True)


def test_many_tasks_are_aggregated(kit):
    journal, now = Journal("state"), time.time()
    journal.write(records.Nodes(now, {f"n{node}": 128 for node in range(1000)}))
    for task in range(1, 40_001):
        journal.write(records.Add(task, f"task {task}"))
        state, start = "failed" if task % 4 == 0 else "done", now + task % 97
        journal.write(records.End(task, state, start + task % 5, start, f"n{task % 1000}", task % 128, tail="x" * 200))
    journal.flush()
    journal.close()
    page = report(kit)
    assert "darker is busier" in page.text
    assert "10,000 failed" in page.text
    assert os.path.getsize("report.html") < 4_000_000


def test_the_csv_has_a_safe_row_for_each_task(kit):
    keys = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", 'a "b",\nc']
    with Farm("state", slots=1) as farm:
        for key in keys:
            farm.add(abs, 1, key=key)
        farm.add(abs, farm.add(int, "x", key="bad"), key="after").exception()
        list(farm.map(abs, range(3)))
    kit.cli("status", "state", "--csv", "tasks.csv")
    with open("tasks.csv", encoding="utf-8-sig", newline="") as file:
        states = {row["task"]: row["state"] for row in csv.DictReader(file)}
    done = [*("'" + key for key in keys[:-1]), keys[-1], *(f"abs({index})" for index in range(3))]
    assert states == {**dict.fromkeys(done, "done"), "bad": "failed", "after": "skipped"}


@pytest.mark.parametrize("words", [("report", "state", "-o"), ("status", "state", "--csv")])
def test_the_journal_is_never_overwritten(kit, words):
    run_files(os.devnull, state="state")
    before = lines_of("state/journal.jsonl")
    assert "would be overwritten" in kit.cli(*words, "state/journal.jsonl", expect=2).stderr
    assert lines_of("state/journal.jsonl") == before
