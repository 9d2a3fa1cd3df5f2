"""Runs the manual's blocks and its examples, as a reader at the top of a clone with the venv activated would."""

import csv
import os
import re
from pathlib import Path

import pytest
from support.machines import ROOT, assert_nothing_left, until

from mpirun_kit.farm import status

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = ROOT / "docs" / "examples"


def blocks(page, submitted=False):
    found = re.findall(r"^```(python|sh|yaml)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [(language, text) for language, text in found if ("#SBATCH" in text) == submitted]


@pytest.fixture
def activated(any_mpi):
    Path("docs").symlink_to(ROOT / "docs")
    return {"PATH": os.path.dirname(any_mpi.python) + os.pathsep + any_mpi.env()["PATH"]}


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_a_page(page, any_mpi, activated):
    for language, text in blocks(page):
        if language == "python":
            any_mpi.script(text, env=activated)
        elif language == "sh":
            any_mpi.run("sh", "-ec", text, env=activated)
        elif "\njobs:" in text:
            Path("jobs.yaml").write_text(text)
            assert any_mpi.cli("table", "--check", "--table", "jobs.yaml").stdout.startswith("OK")
        else:
            Path("mine.yaml").write_text(text)
            assert "mine" in any_mpi.cli("plan", "--site", "mine.yaml", "-n", 4, "atm").stdout
    assert_nothing_left()


def test_the_job_scripts(any_mpi, lab, activated):
    logs = ""
    for _, text in (block for page in PAGES for block in blocks(page, submitted=True)):
        card = re.search(r"#SBATCH (.*)", text)[1].split()
        Path("job.sh").write_text(text)
        code, log = lab.outcome(lab.sbatch(any_mpi, "sh -e job.sh", *card, env=activated))
        assert code == 0, log
        logs += log
    assert "400 done" in logs
    assert "mean of 20 members: 2.0" in logs


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_coupled_example(mpi_install):
    printed = mpi_install.run(mpi_install.python, EXAMPLES / "coupled.py").stdout
    seen = re.findall(r"rank (\d) of 5: (\w+), threads=(\d)", printed)
    assert " ".join(map("".join, seen)) == "0cpl1 1atm1 2atm1 3ocn2 4ocn2"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("forecast", "ranks: 1 4 2"),
        ("rank_prefix", "2 profiles"),
        ("watch", "the computation finished\nexe('sleep')['600'] was hung"),
    ],
)
def test_an_example(any_mpi, activated, name, expected):
    assert expected in any_mpi.run(any_mpi.python, EXAMPLES / f"{name}.py", env=activated).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [("sweep", "best gain: 0.7"), ("tree", "primes below 100,000: 9592"), ("ensemble", "mean of 20 members: 2.0")],
)
def test_an_example_that_resumes(any_mpi, name, expected):
    for _ in range(2):
        assert any_mpi.run(any_mpi.python, EXAMPLES / f"{name}.py").stdout == expected + "\n"
    counts = status(f"{name}.state")
    assert counts["reused"] == counts["done"] > 0


def test_the_collector(kit):
    assert kit.run(kit.python, EXAMPLES / "actors.py").stdout == "240 rows\n"
    with open("out.csv") as file:
        assert len({(station, hour) for _, station, hour in csv.reader(file)}) == 240


def test_the_cycle_is_cancelled_resubmitted_and_given_new_input(any_mpi, lab):
    def submit():
        return lab.sbatch(any_mpi, f"{any_mpi.python} {EXAMPLES / 'cycle.py'}")

    def work_of(job, expected=0):
        code, log = lab.outcome(job)
        assert code == expected, log
        return sorted(re.findall(r"(?m)^(?:wrote|made) (\S+)", log))

    def hours(*numbers):
        return [f"f{hour:03}.{kind}" for hour in numbers for kind in ("nc", "product")]

    Path("forcing.txt").write_text("280")
    Path("stations.txt").write_text("Oslo")
    Path("f003.late").touch()
    job = submit()
    until(lambda: os.path.exists("f002.product") and status("cycle.state")["done"] == 6, 120)
    any_mpi.run("scancel", job, via=lab.login)
    assert work_of(job, expected=75) == hours(0, 1, 2)
    Path("f003.late").unlink()
    assert work_of(submit()) == ["bulletin.txt", *hours(3, 4, 5)]
    Path("stations.txt").write_text("Oslo Bergen")
    assert work_of(submit()) == ["bulletin.txt"]
    Path("forcing.txt").write_text("290.15")
    assert work_of(submit()) == ["bulletin.txt", *hours(*range(6))]
    assert Path("bulletin.txt").read_text() == "Oslo: up to 22.0 C\nBergen: up to 22.0 C\n"


def test_the_forecast_under_sbatch(any_mpi, lab):
    code, log = lab.outcome(lab.sbatch(any_mpi, f"{any_mpi.python} {EXAMPLES / 'forecast.py'}"))
    assert (code, "ranks: 1 4 2" in log, "srun" in log) == (0, True, True), log
    assert len({line.split()[-1] for line in Path("work/forecast.log").read_text().splitlines()}) > 1


@pytest.mark.parametrize(("site", "option"), [("wcoss2", "--cpu-bind depth"), ("hera", "--multi-prog")])
def test_the_forecast_plans_for_a_site(kit, site, option):
    assert option in kit.run(kit.python, EXAMPLES / "forecast.py", site).stdout
    assert os.listdir() == []


def test_the_files_that_the_architecture_names_exist():
    sources = [str(path) for top in ("mpirun_kit", "plugins", "tests") for path in (ROOT / top).rglob("*.*")]
    named = set(re.findall(r"`([\w/]+\.(?:py|pl|c))`", (ROOT / "docs/architecture.md").read_text()))
    assert named and [name for name in named if not any(path.endswith(f"/{name}") for path in sources)] == []
