"""What a table's file means, and how a wrong one is refused."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest
import yaml
from support.machines import ROOT

from mpirun_kit import InvalidRunArgument, InvalidValue, TableError, Unsupported, load_table, mpi, openmp
from mpirun_kit.cli.main import main
from mpirun_kit.cluster import yaml_files
from mpirun_kit.table.keys import TABLE_FILE
from mpirun_kit.units import seconds

SAMPLE = ROOT / "tests/data/table_v1.yaml"
EXAMPLE = ROOT / "docs/examples/jobs.yaml"
with open(ROOT / "tests/data/global_workflow_counts.tsv") as file:
    COUNTS = list(csv.DictReader(file, delimiter="\t"))


def table(text):
    Path("jobs.yaml").write_text(text)
    return load_table("jobs.yaml")


def test_the_example_is_short_and_has_every_row():
    assert len(EXAMPLE.read_text().splitlines()) < 60
    assert len(COUNTS) == 20


@pytest.mark.parametrize("row", COUNTS, ids=lambda row: f"{row['step']}-{row['machine']}-{row['case']}")
def test_the_example_gives_global_workflows_counts(row):
    job = load_table(EXAMPLE).job(row["step"], site=row["machine"], CASE=row["case"])
    launched = row["their_launch"].partition(" -n ")[2].split()[0]
    assert job.ranks == int(row["ranks"] if launched == "N" else launched)
    assert (job.threads, job.nodes, job.exclusive) == (
        int(row["threads"]),
        int(row["nodes"]),
        row["exclusive"] == "True",
    )
    assert job.time == seconds(row["wall_time"], "time")
    assert job.ppn == min(job.ranks, int(row["ranks_a_node"]))
    assert ("excl" in job.card()) == job.exclusive


def test_the_sample_of_version_1():
    loaded = load_table(SAMPLE)
    job = loaded.job("fcst", site="hera", CASE="C768")
    common = {"START": "12:30:00", "DEBUG": "no"}
    atm = openmp(mpi("./atm"), 2).env(**common).modules("intel/2024").rpn(20) * 580
    ocn = mpi("./ocn").cpus(2).rpn(20).memory("2G").env(**common, DT=900).prefix("apptainer", "exec", "ocn.sif") * 120
    assert job.ranks_for(ocn=mpi("./ocn"), atm="./atm") == atm + ocn
    assert (job.ranks, job.nodes, job.time, job.qos, job.directives) == (700, 35, 21600, "batch", ["--no-kill"])
    assert job.values == {"layout_x": 12, "layout_y": 8, "tiles": 6}
    assert [program["first_rank"] for program in job.programs.values()] == [0, 580, None]
    assert (
        "select=13:ncpus=128:mpiprocs=12:ompthreads=10:mem=512000mb+"
        in loaded.job("anal", site="cactus", CASE="C384").card()
    )
    assert "--mem=0\n" in loaded.job("anal", site="hera", CASE="C384").card()
    card = loaded.job("mean", site="hera", MEMBERS=80).card(qos="debug", directives=["--no-kill=off"])
    assert [word in card for word in ("--ntasks=8\n", "--mem=10240M", "--qos=debug", "--no-kill\n", "excl")] == [
        1,
        1,
        1,
        0,
        0,
    ]


def test_what_a_rank_says_itself_beats_the_table():
    job = load_table(SAMPLE).job("anal", site="wcoss2", CASE="C384")
    own = openmp(mpi("gsi"), 4).env(OMP_STACKSIZE="2G") * 3
    assert job.ranks_for(own) == own


def test_choices_come_from_variables_only_where_a_job_needs_them(monkeypatch):
    loaded = load_table(SAMPLE)
    with pytest.raises(TableError, match=r"line 18: the job anal depends on the choice CASE, and it has no value"):
        loaded.job("anal", site="hera")
    monkeypatch.setenv("CASE", "C96")
    assert loaded.job("mean", site="hera", MEMBERS=20).ranks == 2
    with pytest.raises(TableError, match=r"the variable CASE is 'C96'.*C384, C768"):
        loaded.job("anal", site="hera")
    monkeypatch.setenv("CASE", "c768")
    assert [loaded.job("anal", site="hera", **made).ranks for made in ({}, {"CASE": "C384"})] == [825, 270]


def test_a_value_that_a_job_does_not_use_asks_for_no_choice():
    loaded = table("choices: {N: [2, 3]}\nvalues: {twice: 2 * N, one: 1}\njobs: {small: , large: {ranks: twice}}")
    assert loaded.job("small").values == {"one": 1}
    assert loaded.job("large", N=3).values == {"twice": 6, "one": 1}


def test_anchors_and_merge_keys():
    job = table("jobs: {a: &a {ranks: 2, threads: 3}, b: {<<: *a, ranks: 8}}").job("b", site="hera")
    assert (job.ranks, job.threads) == (8, 3)


def test_a_site_file_of_the_tables_own_is_recognised(monkeypatch):
    Path("ours.yaml").write_text("recognise: {variables: {CENTRE: ours}}\ncores: 8")
    loaded = table("sites: [ours.yaml]\njobs: {x: {ranks: 1, rules: [{if: {site: ours}, ranks: 2}]}}")
    assert loaded.job("x").ranks == 1
    monkeypatch.setenv("CENTRE", "ours")
    assert loaded.job("x").ranks == 2


def test_later_rules_win_and_a_setting_beats_them_all():
    loaded = table(
        """
        values: {n: 1, twice: 2 * n}
        defaults: {threads: 4, qos: a, env: {A: 1, B: 1}, rules: [{qos: b, values: {n: 2}}]}
        jobs:
          x:
            qos: c
            programs: {p: {ranks: twice, threads: 2}, q: }
            rules: [{threads: 3, env: {B: 2}, prefix: "nice -n 1"}, {qos: ~, programs: {q: {threads: 1}}}]
        """
    )
    job = loaded.job("x", site="hera")
    assert [(each["ranks"], each["threads"]) for each in job.programs.values()] == [(4, 3), (1, 1)]
    assert (job.qos, job.programs["q"]["env"], job.programs["q"]["prefix"]) == (
        None,
        {"A": "1", "B": "2"},
        ["nice", "-n", "1"],
    )
    assert loaded.job("x", site="hera", n=5).ranks == 11


@pytest.mark.parametrize("saved", ["CRLF", "BOM", "blank lines", "lower case"])
def test_a_table_as_people_save_it(saved):
    text = SAMPLE.read_text()
    changed = {
        "CRLF": text.replace("\n", "\r\n"),
        "BOM": "\ufeff" + text,
        "blank lines": text.replace("\n", " \n\n"),
        "lower case": text.replace("{CASE: C768}", "{case: c768}")
        .replace("ranks:", "Ranks:")
        .replace("x: 12", "X: 12"),
    }
    jobs = [
        each.job("FCST", site="Hera", case="C768").as_dict() for each in (table(changed[saved]), load_table(SAMPLE))
    ]
    assert jobs[0] == jobs[1]


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("{rnaks: 2}", r"jobs.x.rnaks: is not a key. Did you mean 'ranks'\?"),
        ("{rules: [{if: {CASES: a}}]}", r"if.CASES: is not among the table's choices. .*CASE, site"),
        ("{rules: [{if: {CASE: c}}]}", r"'c' is not a choice. Known: a, b"),
        ("{rules: [{if: {CASE: []}}]}", "is an empty list"),
        ("{rules: [{if: {site: herra}, ranks: 2}]}", r"no site 'herra'. Did you mean 'hera'\?"),
        ("{rules: [{if: {CASE: b}, ranks: 2}]}", "no rule gives the ranks of x on the site hera with CASE=a"),
        ("{rules: [{if: {CASE: b}, ranks: widht}]}", r"no value 'widht'. Did you mean 'width'\?"),
        ("{rules: [{if: {CASE: b}, values: {widht: 2}}]}", r"values.widht: is not among .* Did you mean 'width'\?"),
        ("{programs: {p: }, rules: [{programs: {q: {ranks: 1}}}]}", "programs.q: is not among .* Known: p"),
        ("{programs: {p: , q: }, ranks: 4}", "has several programs"),
        ("{programs: {p: , P: }}", "differ only in letter case"),
        ("{rules: [{if: {CASE: b}}, {ranks: 800}]}", "this rule has no settings"),
        ("{rules: [{if: , ranks: 800}]}", "this rule has no condition"),
        ("&x {<<: *x}", "in a circle"),
        ("{ranks: 2, ranks: 3}", "is given twice"),
        ("{ranks: width / 2}", "Divide with //"),
        ("{ranks: 010}", "leading 0"),
        ("{ranks: min(1, 2)}", "holds a comma in quotes"),
        ("{ranks: 2 ** 99}", "neither a whole number nor arithmetic"),
        ("{ranks: 0x10}", "neither"),
        ("{ranks: 1.5}", "neither"),
        ("{ranks: True}", "neither"),
        ("{ranks: width.real}", "neither"),
        ("{ranks: exit(3)}", "neither"),
        ("{ranks: '" + "(" * 240 + "1" + ")" * 240 + "'}", "neither"),
        ("{ranks: " + "1+" * 300 + "1}", "may have 500 characters"),
        ("{ranks: 4 // (width - 4)}", "divides by 0"),
        ("{ranks: 999999999999 * 999999999999}", "more than 18 digits"),
        ("{ranks: 3 - width}", "is -1 for x on the site hera, and must be at least 0"),
        ("{ranks: 0}", "has 0 ranks"),
        ("{ranks: CASE}", "is 'a', which is no whole number"),
        ("{values: {width: width + 1}, ranks: width}", "width is made from itself"),
        ("{threads: 2, env: {OMP_NUM_THREADS: 4}}", "Give 'threads' alone"),
        ("{time: 30}", "has no unit. Write 30m"),
        ("{time: P1M}", "is not a duration"),
        ("{time: ~}", "has no 'time'"),
        ("{exclusive: sure}", "takes true or false"),
        ("{node_memory: 96}", "with its unit"),
        ("{modules: [--force]}", "not a module's name"),
        ('{account: "a\\nb"}', "takes one line of text"),
    ],
)
def test_a_wrong_table_is_refused_with_its_line(job, message):
    with pytest.raises(TableError, match=rf"^jobs.yaml, line 5: .*{message}"):
        text = f"choices: {{CASE: [a, b]}}\nvalues: {{width: 4}}\ndefaults: {{time: 1h}}\njobs:\n  x: {job}\n"
        table(text).job("x", site="hera", CASE="a").card()


@pytest.mark.parametrize(
    ("error", "message", "act"),
    [
        (TableError, r"no job 'fcts'. Did you mean 'fcst'\?", lambda t: t.job("fcts")),
        (TableError, "'C96' is not a CASE .* C384, C768", lambda t: t.job("mean", CASE="C96")),
        (TableError, "no choice or value 'layoutx'. Did you mean 'layout_x'", lambda t: t.job("mean", layoutx=1)),
        (InvalidValue, "takes a whole number, not '1.5'", lambda t: t.job("mean", layout_x=1.5)),
        (InvalidRunArgument, "also needs ocn=", lambda t: t.job("fcst", CASE="C384").ranks_for(atm="a")),
        (InvalidRunArgument, "no program 'ice'", lambda t: t.job("fcst", CASE="C384").ranks_for(ice="a")),
        (Unsupported, "can have 90G", lambda t: t.job("mean", site="hera", MEMBERS=20).card(node_memory="96G")),
        (Unsupported, "need 40G", lambda t: t.job("fcst", site="hera", CASE="C384").card(node_memory="30G")),
        (Unsupported, "shares its nodes", lambda t: t.job("mean", site="hera", MEMBERS=20).card(node_memory="all")),
        (TableError, "No job table is named", lambda _: load_table()),
        (TableError, "of version 1, not '2'", lambda _: table("version: 2")),
        (TableError, "has no jobs", lambda _: table("version: 1")),
    ],
)
def test_a_wrong_request(error, message, act):
    with pytest.raises(error, match=message):
        act(load_table(SAMPLE))


@pytest.mark.parametrize(
    ("text", "expected"), [("PT30M", 1800), ("P1DT2H", 93600), ("pt1m30.5s", 90.5), ("2-00:00:01", 172801)]
)
def test_times(text, expected):
    assert seconds(text, "time") == expected


@pytest.mark.parametrize(
    ("kind", "files", "wrong"),
    [
        ("table", [SAMPLE, EXAMPLE], {"jobs": {"x": {"rules": [{"rnaks": 1}]}}}),
        ("site", [*(ROOT / "site_configs").glob("*.yaml"), ROOT / "tests/data/site_v1.yaml"], {"binding": "socket"}),
    ],
)
def test_the_json_schemas(kind, files, wrong, capsys):
    assert main(["schema", kind]) == 0
    schema = json.loads(capsys.readouterr().out)
    for path in files:
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(wrong, schema)


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        ("jobs: {a: {prefix: [a, b, c, d, e, f, g]}}", "more. Make"),
        ("jobs: {a: {prefix: a b c d e f g}}", "more once"),
        ("jobs: {a: &a {ranks: 1, threads: 1, cpus: 1}, b: {<<: [*a, *a]}}", "more once"),
    ],
)
def test_too_many_values_are_refused_with_the_limit(text, ending):
    form = replace(TABLE_FILE, max_values=10)
    Path("jobs.yaml").write_text("jobs: {a: {prefix: [a, b, c, d, e, f]}}")
    assert yaml_files.read("jobs.yaml", form)
    Path("jobs.yaml").write_text(text)
    with pytest.raises(TableError, match=f"may hold 10 values, and this has {ending}"):
        yaml_files.read("jobs.yaml", form)
