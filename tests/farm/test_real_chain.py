"""A chain of a Fortran model and netCDF tools, through twenty everyday edits. Each says which steps must run again."""

import os
import shutil
from pathlib import Path

import pytest
from support.machines import execute, needs

from mpirun_kit.farm import run_files
from mpirun_kit.farm.report.history import replay

MODEL = """
real :: kappa, forcing(3)
namelist /physics/ kappa
open(10, file='input.nml'); read(10, physics)
read(11, *) forcing
open(12, file='state.cdl')
write(12, '(a, 2(f8.3, ","), f8.3, a)') &
  'netcdf s { dimensions: x = 3; variables: float t(x); data: t = ', kappa * forcing + 1, '; }'
end
"""
FILES = {
    "src/model.f90": MODEL,
    "fix/forcing.a": "1 2 3",
    "fix/forcing.b": "4 5 6",
    "config": "FORCING=a\nUNITS=K",
    "post.nco": "t = t + 273;",
    **{f"mem{member}/input.nml": f"&physics kappa={member} /" for member in (1, 2, 3)},
    "ush/member.sh": """. ./config; cd mem$1; ln -sf ../fix/forcing.$FORCING fort.11; ../model.x; rm fort.11
        ncgen -o ../raw/$1.nc state.cdl; echo member $1 >> ../log""",
    "ush/post.sh": "ncap2 -O -S post.nco raw/$1.nc products/mem$1.nc; sh ush/label.sh products/mem$1.nc",
    "ush/label.sh": 'ncatted -a cycle,global,o,c,"$PDY" $1',
    "cmds": """gfortran src/model.f90 -o model.x
        mkdir -p raw products
        wait
        sh -e ush/member.sh 1
        sh -e ush/member.sh 2
        wait
        sh -e ush/post.sh 1
        sh -e ush/post.sh 2
        wait
        nces -O -y avg products/mem*.nc mean.nc
        wait
        ncks -H mean.nc > mean.txt""",
}
STEPS = {
    "gfortran": "build",
    "mkdir": "folders",
    "member.sh": "member",
    "post.sh": "post",
    "nces": "mean",
    "ncks": "text",
}


def edit(name, old, new):
    return lambda: Path(name).write_text(Path(name).read_text().replace(old, new))


def add_a_member():
    for step in ("member", "post"):
        edit("cmds", f"{step}.sh 2", f"{step}.sh 2\nsh -e ush/{step}.sh 3")()


def through_tar():
    execute(["sh", "-c", "tar cf ../case.tar . && mkdir ../restored && tar xf ../case.tar -C ../restored"])
    os.chdir("../restored")


def touch_all():
    for path in FILES:
        Path(path).touch()


MEMBERS, POSTS = "member1 member2 member3", "post1 post2 post3"
EDITS = [
    ("nothing", lambda: None, ""),
    ("a namelist", edit("mem2/input.nml", "=2", "=2.5"), "member2 post2 mean text"),
    ("a comment in a namelist", edit("mem1/input.nml", "/", "/ ! as in the paper"), "member1"),
    ("a new member", add_a_member, "member3 post3 mean text"),
    ("a file behind a link", edit("fix/forcing.a", "3", "3.5"), f"{MEMBERS} {POSTS} mean text"),
    ("a file that nothing reads", edit("fix/forcing.b", "6", "7"), ""),
    ("a sourced setting", edit("config", "=a", "=b"), f"{MEMBERS} {POSTS} mean text"),
    ("the model's source", edit("src/model.f90", "+ 1", "+ 2"), f"build {MEMBERS} {POSTS} mean text"),
    ("a tool's script", edit("post.nco", "273", "273.15"), f"{POSTS} mean text"),
    ("a script's script", edit("ush/label.sh", "cycle", "date"), f"{POSTS} mean text"),
    ("the day", lambda: os.environ.update(PDY="20261226"), f"{POSTS} mean text"),
    ("the job's id", lambda: os.environ.update(jobid="2"), ""),
    ("an option", edit("cmds", "avg", "max"), "mean text"),
    ("that option again", edit("cmds", "max", "avg"), "mean text"),
    ("a deleted product", lambda: os.remove("mean.txt"), "text"),
    ("a deleted folder", lambda: shutil.rmtree("products"), f"folders {POSTS} mean text"),
    ("an edited product", edit("mean.txt", "t =", "T ="), "text"),
    ("notes and logs", lambda: [Path(name).write_text("checked\n") for name in ("log", "products/notes")], ""),
    ("new times", touch_all, ""),
    ("an archive", through_tar, ""),
]
# These write the time of day into their files, so a step after one of them may or may not find a change.
AFTER_A_DATED_FILE = {"mean", "text"}


def steps_that_ran():
    assert (summary := run_files("cmds", state="state")).returncode == 0, summary
    lines = [row.name for row in replay("state").rows.values() if not row.reused]
    return {step + line[-1] * line[-1].isdigit() for line in lines for word, step in STEPS.items() if word in line}


def fresh_answer():
    shutil.rmtree("../fresh", ignore_errors=True)
    shutil.copytree(".", "../fresh", ignore=shutil.ignore_patterns("state*", "*.nc", "*.x", "*.txt"))
    execute(["bash", "-e", "cmds"], cwd="../fresh")
    return answer("../fresh")


def answer(folder):
    products = sorted(Path(folder, "products").glob("*.nc"))
    dumps = (execute(["ncdump", path]).stdout.splitlines() for path in products)
    labels = [line for dump in dumps for line in dump if line.strip().startswith((":cycle", ":date", "t ="))]
    return Path(folder, "mean.txt").read_text(), labels


@pytest.mark.slow
def test_each_edit_repeats_just_what_it_touches_and_nothing_is_stale(monkeypatch):
    needs("gfortran", "ncgen", "ncap2")
    monkeypatch.setenv("PDY", "20261225")
    monkeypatch.setenv("jobid", "1")
    for name, text in FILES.items():
        Path("case", name).parent.mkdir(parents=True, exist_ok=True)
        Path("case", name).write_text(text + "\n")
    os.chdir("case")
    steps_that_ran()
    for name, change, steps in EDITS:
        change()
        assert set(steps.split()) - AFTER_A_DATED_FILE <= steps_that_ran() <= set(steps.split()), name
        assert answer(".") == fresh_answer(), name
        assert steps_that_ran() == set(), name
