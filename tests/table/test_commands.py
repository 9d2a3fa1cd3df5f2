"""The command ``table``, and ``--job`` for the others."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import cards
from support.machines import BUILDS, ROOT, execute, lines_of, missing

from mpirun_kit.cli.main import main

SAMPLE = ROOT / "tests/data/table_v1.yaml"


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command on the sample, or on jobs.yaml if the test has written one."""

    def run(*words, expect=0):
        monkeypatch.setenv("MPIRUN_KIT_TABLE", "jobs.yaml" if Path("jobs.yaml").exists() else str(SAMPLE))
        status = main([*words[0].split(), *words[1:]])
        out, err = capsys.readouterr()
        assert status == expect, out + err
        return err if expect == 2 else out

    return run


def test_an_edit_changes_only_its_own_lines(cli, monkeypatch):
    before = cli("table").splitlines()
    assert re.search(
        r"(?m)^anal +hera +CASE=C384 +54 nodes, 270 ranks of 8 threads, 5 a node; 01:00:00, excl", "\n".join(before)
    )
    monkeypatch.setenv("CASE", "C768")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n1")
    monkeypatch.setenv("PRODUTIL_RUN_NODESIZE", "8")
    Path("jobs.yaml").write_text(SAMPLE.read_text().replace("ranks: 270", "ranks: 27000"))
    changed = [new for old, new in zip(before, cli("table").splitlines(), strict=True) if old != new]
    assert [line.split()[:4] for line in changed] == [["anal", "hera", "CASE=C384", "5400"]]
    assert {line.split()[1] for line in cli("table mean --site wcoss2").splitlines()} == {"wcoss2"}


def test_check_lists_each_combination_that_fails(cli):
    assert cli("table --check") == "OK: 12 combinations of job, site and choices.\n"
    Path("sites").mkdir()
    Path("sites/ours.yaml").write_text("scheduler: slurm\ncores: 4\ncard_needs: [--account]")
    Path("jobs.yaml").write_text(
        """
        sites: [wcoss2, hera, sites/ours.yaml]
        defaults: {time: 5m}
        jobs:
          wide: {threads: 64, account: a}
          urgent: {qos: debug, rules: [{if: {site: ours}, account: a}]}
          unpaid:
        """
    )
    said = cli("table --check", expect=1)
    failed = re.findall(r"(?m)^(\w+) +(\w+) +FAILS", said)
    assert failed == [("wide", "hera"), ("wide", "ours"), ("urgent", "wcoss2"), ("unpaid", "ours")]
    assert said.endswith("FAILED: 4 of 9 combinations.\n")
    assert "--qos=debug" in cli("card --job urgent --site ours")


def test_too_many_combinations_are_refused(cli):
    names = [f"C{n}" for n in range(30)]
    choices, condition = {name: ["a", "b"] for name in names}, dict.fromkeys(names, "a")
    Path("jobs.yaml").write_text(
        json.dumps({"sites": "hera", "choices": choices, "jobs": {"x": {"rules": [{"if": condition, "ranks": 2}]}}})
    )
    assert "1,073,741,824 combinations" in cli("table --check", expect=2)


def test_json(cli):
    job = json.loads(cli("table anal --json --site hera --set CASE=C384"))
    assert [job[key] for key in ("ranks", "threads", "ppn", "nodes", "time")] == [270, 8, 5, 54, 3600]
    assert len(json.loads(cli("table --json"))) == 12


def test_plan_says_which_rule_gave_each_number(cli):
    said = " ".join(cli("plan --job fcst --site hera --set CASE=C768 --set tiles=1 ./a : -n 7 ./o").split())
    assert "layout_x 12 line 30, rule 1 of the job fcst, if CASE=C768" in said
    assert "atm.ranks 96 line 26, the job fcst: layout_x * layout_y * tiles" in said
    assert "ocn.ranks 7 the command line, over line 30" in said
    assert "tiles 1 set on the command line" in said
    assert "atm.fill_nodes 100 ranks line 26" in said
    assert "Ranks (107)" in said


def test_an_option_beats_the_table(cli):
    card = cli("card --job anal --site hera --set CASE=C384 -t 4 --time PT10M --queue q --node-memory 50G --name n")
    for line in (
        "ntasks=270",
        "cpus-per-task=4",
        "time=00:10:00",
        "partition=q",
        "mem=51200M",
        "job-name=n",
        "qos=batch",
    ):
        assert f"#SBATCH --{line}\n" in card


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --job fcst --set CASE=C384 ./atm", "has 2 programs (atm, ocn), and the command line has 1"),
        ("run --job mean --set MEMBERS=20", "A program is missing"),
        ("run --set CASE=C384 true", "need --job"),
        ("run --job fcst --set CASE=C384 ./ocn.x : ./atm.x", "in the order atm : ocn"),
        ("plan", "A program is missing"),
        ("farm --job fcst --set CASE=C384 cmds", "A farm takes a job of one program"),
        ("table mean --set MEMBERS", "has no value"),
        ("table mean --job anal", "Give one"),
        ("table --shell", "is for one job"),
        ("table --set site=hera", "Write --site hera"),
    ],
)
def test_a_wrong_command_line(cli, line, message):
    assert message in cli(line, expect=2)


def test_an_option_is_for_the_first_program_whether_or_not_that_is_named(cli):
    line = "card --job fcst --site hera --set CASE=C384 -t 4"
    assert cli(line) == cli(line, "./a", ":", "./o")


def test_no_gpus_and_a_name_from_a_directive(cli):
    Path("jobs.yaml").write_text("jobs: {x: {time: 1h, gpus: 1, account: a, qos: q, directives: [--job-name=mine]}}")
    card = cli("card --job x --site perlmutter --gpus 0")
    assert (card.count("--job-name"), "gpu" in card) == (1, False)
    assert "no site to check for" in cli("table --check", expect=2)


def test_run_check_and_farm(any_mpi):
    Path("jobs.yaml").write_text(
        """
        defaults: {env: {WHO: all}}
        jobs:
          pair:
            programs: {a: {ranks: 2}, off: {ranks: 0}, b: {threads: 2, env: {WHO: b}, prefix: [env, IN=yes]}}
          post: {ranks: 1, env: {OMP_NUM_THREADS: 2}, prefix: env IN=yes}
        """
    )
    env, show = {"MPIRUN_KIT_TABLE": "jobs.yaml"}, "echo $WHO-$OMP_NUM_THREADS-$IN"
    ran = any_mpi.cli("run", "--job", "pair", "sh", "-c", show, ":", "sh", "-c", show, env=env)
    assert sorted(ran.stdout.split()) == ["all-1-", "all-1-", "b-2-yes"]
    assert "OK: 3 ranks" in any_mpi.cli("check", "--job", "pair", env=env).stdout
    Path("cmds").write_text(f"mkdir only_one && {show} >> out && sleep 0.1 && rmdir only_one\n" * 2)
    for more in ((), (), ("--env", "WHO=me")):
        any_mpi.cli("farm", "--job", "post", "cmds", "--state", "state", *more, env=env)
    assert lines_of("out") == ["all-2-yes"] * 2 + ["me-2-yes"] * 2


def with_account(text, **more):
    job = {"ranks": 44, "threads": 4, "time": "90m", "account": text, "node_memory": "20G", "queue": "dev", **more}
    Path("jobs.yaml").write_text(json.dumps({"values": {"width": 3, "nodes": 1}, "jobs": {"x": job}}))


def test_shell_text_stays_text(cli):
    with_account(cards.HARD_TEXT)
    script = 'eval "$1"; printf "%s|" "$ranks" "$threads" "$nodes" "$time" "$exclusive" "$width" "$qos" "$account"'
    said = execute(["sh", "-uc", script, "sh", cli("table x --shell --site hera")]).stdout
    assert said == f"44|4|5|5400|true|3||{cards.HARD_TEXT}|"


@pytest.mark.parametrize(
    ("site", "expected"),
    [
        (
            "hera",
            "account='<a> &\"b\"'|partition=dev|nodes=5:ppn=10:tpp=4|walltime=01:30:00|memory=20480M|native=--ntasks=44"
            "|native=--cpus-per-task=4|native=--threads-per-core=1|native=--exclusive",
        ),
        (
            "wcoss2",
            "account='<a> &\"b\"'|queue=dev|nodes=1:ppn=32:tpp=4+1:ppn=12:tpp=10|walltime=01:30:00"
            "|memory=20480MB|native=-l place=scatter:exclhost",
        ),
    ],
)
def test_rocoto(cli, site, expected):
    with_account('<a> &"b"')
    task = ElementTree.fromstring(f"<task>{cli('table x --rocoto --site', site)}</task>")
    assert "|".join(f"{each.tag}={each.text}" for each in task) == expected


@pytest.mark.parametrize(
    ("job", "nodes", "warns"),
    [
        ("ranks: 8, cpus: 4", "1:ppn=8:tpp=4", True),
        ("ranks: 64, ppn: 32", "2:ppn=32:tpp=4", True),
        ("programs: {a: {ranks: 1, threads: 2}, b: {ranks: 2}}", "1:ppn=3:tpp=2", True),
        ("programs: {a: {ranks: 100, threads: 2, ppn: 64}, b: {ranks: 40, ppn: 40}}", "+1:ppn=40:tpp=3", False),
    ],
)
def test_rocoto_asks_pbs_for_the_cpus_of_the_ranks(kit, job, nodes, warns):
    Path("jobs.yaml").write_text(f"jobs: {{x: {{time: 1h, {job}}}}}")
    done = kit.cli("table", "x", "--table", "jobs.yaml", "--rocoto", "--site", "wcoss2")
    assert (f"{nodes}</nodes>" in done.stdout, "OMP_NUM_THREADS" in done.stderr) == (True, warns)


def test_rocoto_is_refused_where_no_tpp_fits(cli):
    Path("jobs.yaml").write_text("jobs: {x: {time: 1h, programs: {a: {ranks: 100, threads: 2}, b: {ranks: 40}}}}")
    assert "76 ranks that need 112 CPUs" in cli("table x --rocoto --site wcoss2", expect=2)


_CYLCS_HEADER = """
import os, sys
from cylc.flow.cfgspec.workflow import RawWorkflowConfig
from cylc.flow.job_runner_mgr import JobRunnerManager
task = RawWorkflowConfig(os.path.abspath("flow/flow.cylc"), None, {}, None).get(["runtime", "x"])
job = {"job_file_path": "job", "task_id": "1/x", "workflow_name": "w", "platform": {}, "directives": task["directives"]}
job["execution_time_limit"] = task["execution time limit"]
print(*JobRunnerManager()._get_sys(sys.argv[1]).format_directives(job), sep="\\n")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("site", "runner", "directives"),
    [
        ("hera", "slurm", ["--comment='a #1, b'", "-C big", "--no-kill"]),
        ("wcoss2", "pbs", ["-l debug=true", "-j oe", "-V"]),
    ],
)
def test_real_cylc_writes_the_same_card(cli, site, runner, directives):
    if not (BUILDS / "cylc/bin/cylc").exists():
        missing(f"there is no venv with cylc-flow in {BUILDS / 'cylc'}")
    with_account("R&D #1", directives=directives)
    Path("flow").mkdir()
    Path("flow/flow.cylc").write_text(
        f"[scheduling]\n[[graph]]\nR1 = x\n[runtime]\n{cli('table x --cylc --site', site)}"
    )
    env = {"HOME": str(Path.cwd()), "PATH": "/usr/bin:/bin"}
    execute([BUILDS / "cylc/bin/cylc", "validate", "./flow"], env=env)
    theirs = set(execute([BUILDS / "cylc/bin/python", "-c", _CYLCS_HEADER, runner], env=env).stdout.splitlines())
    ours = [
        line for line in cli("card --job x --site", site).splitlines()[1:] if not re.search("time=|name=|-N ", line)
    ]
    assert {line.replace("R\\&D\\ \\#1", '"R&D #1"') for line in ours} <= theirs
    assert theirs & {"#SBATCH --time=90:00", "#PBS -l walltime=5400"}


@pytest.mark.parametrize(
    ("more", "message"), [({"queue": "{{ x }}"}, "as plain text"), ({"directives": ["-L=a", "-L=b"]}, "only the last")]
)
def test_what_cylc_cannot_take_is_refused(cli, more, message):
    with_account("a", **more)
    assert message in cli("table x --cylc --site hera", expect=2)


def test_a_farm_keeps_to_the_jobs_ranks_on_each_node(kit):
    Path("jobs.yaml").write_text("version: 1\njobs:\n  post: {ranks: 2, ppn: 1}\n")
    Path("cmds").write_text("mkdir alone && sleep 0.3 && rmdir alone\n" * 2)
    assert "2 done" in kit.cli("farm", "--table", "jobs.yaml", "--job", "post", "cmds").stderr


def test_a_farm_refuses_two_numbers_of_threads(cli):
    Path("jobs.yaml").write_text("jobs: {post: {ranks: 2}}")
    assert "contradicts -t 2" in cli("farm --job post -t 2 --env OMP_NUM_THREADS=3 cmds", expect=2)


def test_plan_does_not_credit_nodes_that_an_option_replaced(cli):
    Path("jobs.yaml").write_text("jobs: {x: {nodes: 2}}")
    assert "nodes as needed the command line, over line 1" in " ".join(cli("plan --job x --site hera -n 3").split())
    assert "Ranks (80)" in cli("plan --job x --site hera --nodes 4")  # which sizes the allocation, and not the program
