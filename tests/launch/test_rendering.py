"""Launch lines: those of real operations, and those that other tools' users have seen go wrong."""

import itertools
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from mpirun_kit import (
    MPIConfigError,
    MPIDisabled,
    MpirunKitWarning,
    MPITooManyRanks,
    NestedLaunch,
    PluginError,
    Unsupported,
    checkrun,
    exe,
    mpi,
    mpirun,
    mpiserial,
    openmp,
    plan,
    run,
    runstr,
)
from mpirun_kit.cluster import facts

REAL = [
    json.loads(line) for line in (Path(__file__).parents[1] / "data/real_command_lines.jsonl").read_text().splitlines()
]
OUT_OF_SCOPE = {
    "frontera-second-half": "ibrun is not a built-in launcher",
    "summit-gpu": "jsrun is not a built-in launcher, and the machine is retired",
    "bluewaters-mpmd": "ALPS aprun is not a built-in launcher, and the machine is retired",
}
SPELLINGS = {"n": "ranks", "np": "ranks", "ntasks": "ranks", "ppn": "ppn", "ntasks-per-node": "ppn", "N": "nodes"}
SPELLINGS |= {
    "nodes": "nodes",
    "depth": "cpus",
    "d": "cpus",
    "c": "cpus",
    "cpus-per-task": "cpus",
    "cores-per-task": "cpus",
    "gpus-per-task": "gpus",
}


def counts(words):
    """The counts that each segment of a line asks for."""
    segments, words = (
        [{}],
        [
            part
            for word in words
            for part in ([word[:2], word[2:]] if word[2:].isdigit() and word[0] == "-" else word.split("=", 1))
        ],
    )
    for word, value in zip(words, [*words[1:], ""], strict=True):
        if word == ":":
            segments.append({})
        elif word.startswith("-") and word.lstrip("-") in SPELLINGS:
            assert SPELLINGS[word.lstrip("-")] not in segments[-1]
            segments[-1][SPELLINGS[word.lstrip("-")]] = int(value)
    return segments


def expression(entry):
    groups, sharing = (
        [],
        [word for word in entry["command"].split() if word.startswith(("--ntasks-per-gpu", "--gpu-b"))],
    )
    for number, wanted in enumerate(entry["programs"]):
        rank = mpiserial(exe("job")) if entry["kind"] == "farm" else mpi(f"program{number}")
        rank = openmp(rank, wanted["threads"]) if wanted["threads"] else rank
        rank = rank.cpus(wanted["cpus_per_rank"]) if "cpus_per_rank" in wanted else rank
        rank = rank.addlocalopts(sharing) if "ranks_per_gpu" in wanted else rank
        groups.append(rank.rpn(wanted["ranks_per_node"] or 0).gpus(wanted.get("gpus_per_rank", 0)) * wanted["ranks"])
    return sum(groups)


@pytest.mark.parametrize(
    "entry", [entry for entry in REAL if entry["id"] not in OUT_OF_SCOPE], ids=lambda entry: entry["id"]
)
def test_a_real_line(entry):
    site = {"noaa-rdhpcs": "hera", "metoffice-ex": "none", "tuolumne": "none"}.get(entry["site"], entry["site"])
    launcher = {"pals": "pbs_cray_intel", "srun": "slurm_srun", "flux": "flux"}[entry["launcher"]]
    planned = plan(expression(entry), site=site, nodes=entry["nodes"], launcher=launcher if site == "none" else None)
    assert planned.launcher == launcher
    assert entry["nodes"] in (None, planned.nodes)
    ours, theirs = (
        counts(itertools.takewhile(sys.executable.__ne__, planned.argv)),
        counts(shlex.split(entry["command"])),
    )
    if entry["launcher"] == "srun" and entry["kind"] == "mpmd":  # one step with --multi-prog, in place of their colons
        assert ours[0]["ranks"] == sum(program["ranks"] for program in entry["programs"])
        for program in entry["programs"]:
            cpus = program.get("cpus_per_rank") or program["threads"] or 1
            assert ours[0]["cpus"] == cpus or f" cpus={cpus} " in "".join(planned.files.values())
        return
    for mine, real, program in zip(ours, theirs, entry["programs"], strict=True):
        assert real.items() <= mine.items()
        assert (mine["ranks"], mine["cpus"]) == (
            program["ranks"],
            program.get("cpus_per_rank") or program["threads"] or 1,
        )
        assert program["ranks_per_node"] in (None, mine.get("ppn") or mine["ranks"] / mine.get("nodes", 1))
        assert planned.env["OMP_NUM_THREADS"] == str(program["threads"] or 1)
    assert {
        word for word in entry["command"].split() if word.startswith(("--hint", "--gpu-bind", "--ntasks-per-gpu"))
    } <= set(planned.argv)


def test_an_ordinary_job_is_the_line_that_an_operator_would_type():
    job = openmp(mpi("gsi")["x"], 8).rpn(16) * 784
    assert shlex.join(plan(job, site="wcoss2").argv) == "mpiexec -n 784 --ppn 16 --depth 8 --cpu-bind depth gsi x"
    assert not any(plan(job, launcher=name, nodes=49).files for name in ("slurm_srun", "hydra", "openmpi"))


def test_srun_always_states_cpus_per_task_and_edits_neither_variable(slurm_job, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_CPUS_PER_NODE", "40(x4)")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "10")
    monkeypatch.setenv("SLURM_TRES_PER_TASK", "cpu:1")
    planned = plan(openmp(mpi("a"), 10) * 4)
    assert "--cpus-per-task=10" in planned.argv
    assert "--cpus-per-task=1" in plan(mpi("a") * 4).argv
    assert "PER_TASK" not in planned.to_shell()


def test_the_stated_threads_beat_the_inherited_ones(pals, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "128")
    show = mpi("printenv")["OMP_NUM_THREADS"]
    with pytest.warns(MpirunKitWarning, match="128 is overruled"):
        assert sorted(runstr(openmp(show, 2) + show + show.env(OMP_NUM_THREADS=3)).split()) == ["1", "2", "3"]
    assert [segment["cpus"] for segment in counts(json.loads((pals / "pals.log").read_text()))] == [2, 1, 3]
    assert os.environ["OMP_NUM_THREADS"] == "128"


def test_pals_has_global_options_once_and_a_binding_with_every_depth(pals):
    planned = plan(mpirun(mpi("a") * 10 + openmp(mpi("b"), 2) * 2, label_io=True))
    assert planned.launcher == "pbs_cray_intel"
    assert planned.argv[1:4] == ["--no-transfer", "--label", "--hostfile"]
    assert [planned.argv.count(word) for word in ("--label", "--hostfile", "-n", "--depth", "--cpu-bind", "--ppn")] == [
        1,
        1,
        2,
        2,
        2,
        0,
    ]
    assert planned.files[planned.argv[4]] == "nid1\n" * 8 + "nid2\n" * 4


def test_pals_takes_ranks_per_node_for_all_programs_or_refuses(pals, monkeypatch):
    assert counts(plan(mpi("a").rpn(4) * 8 + mpi("b") * 3).argv) == [
        {"ranks": 8, "ppn": 4, "cpus": 1},
        {"ranks": 3, "ppn": 3, "cpus": 1},
    ]
    with pytest.raises(MPITooManyRanks, match=r"5 nodes \(PALS takes --ppn"):
        plan(mpi("a").rpn(1) * 3 + mpi("b") + mpi("c"))
    monkeypatch.setenv("PRODUTIL_RUN_HYPERTHREADS", "2")
    assert counts(plan(mpirun(mpi("a"), allranks=True)).argv)[0]["ranks"] == 32
    assert counts(plan(mpi("a") * 64).argv)[0]["ppn"] == 16


def test_the_stand_in_rejects_what_pals_does(pals):
    assert run(mpi("true").addlocalopts(["--bind-to", "core"])) == 1


@pytest.mark.parametrize(
    "variable", ["OMPI_COMM_WORLD_RANK", "PALS_RANKID", "PMI_RANK", "SLURM_STEP_ID", "INSIDE_APRUN"]
)
def test_a_nested_launch_is_refused_but_still_renders(pals, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    assert plan(mpi("true")).env["INSIDE_APRUN"] == ("2" if variable == "INSIDE_APRUN" else "1")
    with pytest.raises(NestedLaunch, match=variable):
        checkrun(mpi("true"))


def test_turbo(tmp_path, monkeypatch):
    job = mpi("a").turbo() * 2
    monkeypatch.setattr(facts, "_FREQUENCIES", str(tmp_path / "frequencies"))
    assert "--cpu-freq=high" in plan(job, site="hera").argv
    Path("frequencies").write_text("2400000 2601000 1200000 \n")
    assert "--cpu-freq=2601000" in plan(job, site="hera").argv
    Path("s.yaml").write_text("extends: hera\nturbo_khz: 3000000")
    assert "--cpu-freq=3000000" in plan(job, site="s.yaml").argv
    for launcher in ("hydra", "openmpi", "pbs_cray_intel"):
        with pytest.raises(Unsupported, match=f"{launcher} cannot do turbo"):
            plan(job, launcher=launcher)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (mpi("a").addlocalopt("--mem=1G") + mpi("b"), "local options"),
        (mpi("a").turbo() + mpi("b"), "turbo"),
        (mpi("a").addlocalopts(["-n", 3]), "contradicts the layout"),
        (mpi("a") * 0, "no ranks"),
        ((mpi("a") + mpi("b")) * 10**8, "10,000 groups"),
        (mpiserial(exe("a")).rpn(1) + mpiserial(exe("b")), "same for all"),
    ],
    ids=range(6),
)
def test_what_srun_cannot_do_is_refused_by_name(slurm_job, job, message):
    with pytest.raises(MPIConfigError, match=message):
        plan(job)


def test_every_multi_prog_rank_has_one_line_and_a_long_list_becomes_a_script():
    planned = plan(mpi("a")["100%", "it's"] * 3 + mpi("b") * 0 + mpi("c"), site="hera")
    assert "--ntasks=4" in planned.argv
    programs = re.sub(r"\S*perl' '-t' \S+ 'rank=SLURM_PROCID\S*' ", "", planned.files[planned.argv[-1]])
    assert programs == "0-2 'a' '100%' 'it'\\''s'\n3-3 'c'\n"
    assert "--multi-prog" not in plan(sum(mpi("p")[n, "x" * 60] for n in range(1000)), site="hera").argv


def test_an_unknown_launcher_and_none_at_all(kit, monkeypatch, tmp_path):
    with pytest.raises(PluginError, match=r"no launcher 'hydar'.*Did you mean 'hydra'.*slurm_srun"):
        plan(mpi("a"), launcher="hydar")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    with pytest.raises(MPIDisabled, match=r"(?s)No MPI launcher.*openmpi: .*pip install mpich"):
        run(mpi("a"))
    with pytest.raises(MPIDisabled, match="cannot run here"):
        run(mpirun(mpi("a"), launcher="openmpi"))


def test_a_launcher_is_known_by_what_it_is_and_precedence_holds(pals, monkeypatch):
    assert plan(mpi("a")).launcher == "pbs_cray_intel"
    monkeypatch.setenv("MPIRUN_KIT_LAUNCHER", "openmpi")
    assert plan(mpi("a"), site="hera").launcher == "openmpi"
    assert plan(mpi("a"), launcher="hydra").launcher == "hydra"
    assert plan(mpi("a"), launcher="hydra").argv[0] != shutil.which("mpiexec")


def test_explain():
    job = mpi("cpl") + openmp(mpi("atm"), 4) * 96 + mpi("io").rpn(4).cpus(8) * 8
    text = " ".join(plan(job, site="wcoss2").explain().split())
    for expected in (
        "Site: wcoss2 (it was asked for)",
        "wcoss2.yaml names it",
        "needs 6 nodes, 128 CPUs each",
        "1-96 atm 4 threads, 4 CPUs 32 each on node2,node3,node4",
        "--ppn 4 .rpn()",
        "--depth 8 .cpus()",
        "OMP_PLACES=cores the site wcoss2",
    ):
        assert expected in text
    assert "'rank=SLURM_PROCID,forward=1,observe=2' '/bin/bash'" in plan(job, site="hera", nodes=12).explain()
    assert len(plan(mpi("a") * 1_000_000, site="wcoss2").explain()) < 2000
    assert not os.listdir()


def test_a_hint_among_local_options_is_not_cancelled_by_a_binding():
    assert "--cpu-bind=cores" in plan(mpi("a") * 2, site="hera").argv
    argv = plan(mpi("a").addlocalopts("--hint=memory_bound") * 2, site="hera").argv
    assert [word for word in argv if word.startswith(("--hint", "--cpu-bind"))] == ["--hint=memory_bound"]
