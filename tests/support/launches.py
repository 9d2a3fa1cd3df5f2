"""Launches that every launcher must get right, and what their ranks must see."""

import json
import os
import pickle
import random
import shutil
from pathlib import Path

from support.machines import SUPPORT

from mpirun_kit import mpi, mpirun, openmp

RUN = "import pickle, mpirun_kit; mpirun_kit.checkrun(pickle.load(open('job', 'rb')), timeout=100)"


def launch(install, job, via=(), **env):
    """Run ``job``, and return what each rank saw."""
    shutil.rmtree("reports", ignore_errors=True)
    os.mkdir("reports")
    Path("job").write_bytes(pickle.dumps(job))
    install.run(install.python, "-c", RUN, via=via, env={"REPORTS": os.path.abspath("reports"), **env})
    assert not list(Path().glob(".mpirun_kit.*"))
    return [json.loads(Path(f"reports/{rank}.json").read_text()) for rank in range(len(os.listdir("reports")))]


def coupled(program):
    """A coupler, an atmosphere with its writers, an ocean, and waves that are switched off."""
    os.makedirs("ocean dir", exist_ok=True)
    atm = program("atm")["atm nml"]
    ocean = openmp(program("ocn"), 3).env(OMP_STACKSIZE="64M").cd("ocean dir")
    return program("cpl") + openmp(atm, 2) * 2 + atm.rpn(2) * 2 + ocean * 2 + program("wav") * 0


def programs(install, language):
    for name in ("cpl", "atm", "ocn", "wav"):
        if not os.path.exists(name):
            shutil.copy(install.compiled() if language == "c" else SUPPORT / "report.py", name)
    return lambda name: mpi([install.python] * (language != "c") + [os.path.abspath(name)])


def assert_coupled(ranks, hosts):
    here = os.getcwd()
    expected = [("cpl", [], 1, "", here)] + [("atm", ["atm nml"], 2, "", here)] * 2
    expected += [("atm", ["atm nml"], 1, "", here)] * 2 + [("ocn", [], 3, "64M", here + "/ocean dir")] * 2
    assert [(Path(r["program"]).name, r["args"], r["threads"], r["stack"], r["cwd"]) for r in ranks] == expected
    assert {(rank["size"], rank["sum"]) for rank in ranks} == {(7, 21)}
    assert [rank["host"] for rank in ranks] == hosts


THREE_NODES = ["n1"] * 3 + ["n2"] * 2 + ["n3"] * 2


HARD = ["", ":", "'", '"', "%t", "100%", "a\nb", " ", "\t", "\\", "$HOME", "`id`", "*", "#x", "é€", "a,b", "a=b", ";"]
HARD += [
    "--bind-to",
    "--map-by",
    "--mca",
    "-mca",
    "-n",
    "-x",
    "--",
    "-h",
    "--version",
    "-np",
    "--prefix",
    "-genv",
    "\udcff",
]


def assert_words_arrive(install, via=(), **env):
    """Each hard word alone, since one bad word puts a whole group in a script; then random mixtures; then 2,000."""
    chance = random.Random(2)

    def word():
        return "".join(chance.choices(HARD, k=chance.randint(1, 3)))

    cases = [([each, "x"], each) for each in HARD] + [([word() for _ in range(4)], word()) for _ in range(6)]
    cases += [([f"a{n}" for n in range(200)], "many"), ([word() for _ in range(2000)], word() * 2000)]
    report = mpi(install.python)["-S", SUPPORT / "report.py"]
    for start in range(0, len(cases), 20):
        some = cases[start : start + 20]
        ranks = launch(install, sum(report[args].env(V=value) for args, value in some), via, NO_MPI=1, **env)
        assert [(rank["args"], rank["env"]["V"]) for rank in ranks] == some
    alone = [
        each
        for each in HARD
        if each.isprintable() and each not in ("", ":", "--bind-to", "--map-by", "--mca", "-mca", "--", "--prefix")
    ]
    [rank] = launch(install, mpirun(report[alone]).env(V="a,b\n'"), via, NO_MPI=1, **env)
    assert (rank["args"], rank["env"]["V"]) == (alone, "a,b\n'")


# One table of requests through every launcher, on three nodes. A cell is what each rank must see.
def requests(report, option):
    rows = {
        "spmd": (report * 16, [{"host": 0}] * 8 + [{"host": 1}] * 8),
        "mpmd": (report["a"] * 2 + report["b"] * 3, [{"args": ["a"]}] * 2 + [{"args": ["b"]}] * 3),
        "threads": (
            openmp(report, 4) * 2 + openmp(report, 2) * 2,
            [{"threads": 4, "host": 0}] * 2 + [{"threads": 2, "host": 1}] * 2,
        ),
        "rpn": (report.rpn(2) * 5, [{"host": node} for node in (0, 0, 1, 1, 2)]),
        "env": (report.env(OMP_STACKSIZE="1M") + report.env(OMP_STACKSIZE="2 M"), [{"stack": "1M"}, {"stack": "2 M"}]),
        "quoted": (report["a b", "it's"] + report['"q"'], [{"args": ["a b", "it's"]}, {"args": ['"q"']}]),
        "allranks": (mpirun(report, allranks=True), [{"threads": 1}] * 5),
        "local options": (report.addlocalopts(option) * 2, [{"cwd": "/usr"}] * 2),
    }
    return rows.items()


IN_USR = {"slurm_srun": ["--chdir=/usr"], "pbs_cray_intel": ["--wdir", "/usr"], "flux": ["--cwd=/usr"]}


def assert_table(install, launcher, via, hosts, **env):
    option = IN_USR.get(launcher, ["-wdir", "/usr"])
    env |= {"NO_MPI": 1, "TOTAL_TASKS": 5, "OMP_NUM_THREADS": 99, "MPIRUN_KIT_LAUNCHER": launcher}
    for name, (job, cells) in requests(mpi(install.python)["-S", SUPPORT / "report.py"], option):
        ranks = [{**rank, "host": hosts.index(rank["host"])} for rank in launch(install, job, via, **env)]
        assert [{key: rank[key] for key in cell} for rank, cell in zip(ranks, cells, strict=True)] == cells, name
    code = "from mpirun_kit import *; run(openmp(exe('printenv')['OMP_NUM_THREADS'], 3))"
    assert install.script(code, via=via, env=env).stdout == "3\n"
