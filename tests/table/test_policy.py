"""A table's policy, sizes in nodes, arithmetic on times, accounts from variables, and cards of several launches."""

import json
import textwrap
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest

from mpirun_kit import load_table
from mpirun_kit.cli.main import main
from mpirun_kit.errors import TableError

TABLE = """
    version: 1
    sites: [hera]
    choices: {CASE: [small, large]}
    values: {hours: 6}
    defaults: {account_from: ACCOUNT}
    jobs:
      fcst:
        time: 10m + hours * 90s
        nodes: 2
        threads: 4
        spares: hours // 6
        watch: 10m
        stall: 20m + hours * 1m
        on_hang: kill
        timeout: 1h
        grace: 30
        screen: true
        relaunch: 2
        prepare: ./restart.sh $X
        rules: [{if: {CASE: large}, ranks: 7, account: $ACCOUNT}]
      grid: {ranks: 1, memory: 80G}
      ics: {nodes: 3, ppn: 12, rules: [{if: {CASE: large}, nodes: 5}]}
      prep: {time: 1h, launches: [grid, ICS]}
"""


@pytest.fixture(autouse=True)
def table(clean, monkeypatch):
    Path("jobs.yaml").write_text(textwrap.dedent(TABLE))
    for name, value in {"MPIRUN_KIT_TABLE": "jobs.yaml", "CASE": "small", "ACCOUNT": "gfs"}.items():
        monkeypatch.setenv(name, value)


def job(name, **settings):
    return load_table().job(name, site="hera", **settings)


def test_a_size_in_nodes_fills_them_and_gives_way_to_later_ranks():
    assert (job("fcst").ranks, job("fcst").nodes, job("ics").ranks, job("fcst", CASE="large").ranks) == (20, 2, 36, 7)


def test_times_take_arithmetic():
    assert (job("fcst").time, job("fcst", hours=48).time, job("fcst").policy["watch"].stall) == (1140, 4920, 1560)


def test_the_account_comes_from_a_variable_and_text_stays_text(monkeypatch):
    assert (job("fcst").account, job("fcst", CASE="large").account) == ("gfs", "$ACCOUNT")
    monkeypatch.delenv("ACCOUNT")
    assert "--account=other" in job("fcst").card(account="other")
    with pytest.raises(TableError, match="line 6: account_from: the variable ACCOUNT is not set"):
        job("fcst").card()
    assert main(["table", "--check"]) == 0


def test_the_policy_is_keywords_for_checkrun():
    policy = job("fcst").policy
    watch = policy.pop("watch")
    assert (watch.patience, watch.on_hang) == (600, "kill")
    assert policy == {"timeout": 3600, "grace": 30, "screen": True, "relaunch": 2, "prepare": "./restart.sh $X"}


@pytest.mark.slow
def test_the_policy_holds_for_a_launch_unless_an_option_beats_it(kit):
    Path("jobs.yaml").write_text("jobs: {a: {watch: 1s, on_hang: kill, grace: 1s, relaunch: 1, prepare: touch again}}")
    model = "sh", "-c", "[ -e again ] || sleep 99"
    kit.cli("run", "--job=a", "--relaunch=0", *model, expect=124)
    assert "This is attempt 2 of 2" in kit.cli("run", "--job=a", *model).stderr
    Path("lines").write_text("sleep 99\n")
    assert "A farm is not relaunched" in kit.cli("farm", "--job=a", "lines", expect=2).stderr
    Path("jobs.yaml").write_text("jobs: {a: {timeout: 0.5s, screen: true}}")
    assert "timeout" in kit.cli("farm", "--job=a", "lines", expect=1).stderr


def test_spares_reach_the_card_rocoto_and_cylc(capsys):
    said = []
    for words in (["card", "--job=fcst"], ["table", "fcst", "--rocoto"], ["table", "fcst", "--cylc"]):
        assert main([*words, "--site=hera"]) == 0
        said.append(capsys.readouterr().out)
    card, rocoto, cylc = said
    assert {"#SBATCH --nodes=3", "#SBATCH --no-kill"} <= set(card.splitlines())
    task = ET.fromstring(f"<task>{rocoto}</task>")
    assert (task.findtext("nodes"), task.findtext("envar/value")) == ("3:ppn=10:tpp=4", "spares:1,nodes:3,ranks:20")
    assert "--no-kill" in [each.text for each in task.findall("native")]
    assert {"--nodes = 3", "--no-kill =", "[[[environment]]]"} <= set(map(str.strip, cylc.splitlines()))


def test_one_card_fits_several_launches(capsys):
    assert main(["card", "--job=prep", "--site=hera", "--set=CASE=large"]) == 0
    assert {"#SBATCH --nodes=5", "#SBATCH --mem=0", "#SBATCH --job-name=prep"} <= set(
        capsys.readouterr().out.splitlines()
    )
    assert main(["table", "prep", "--site=hera", "--json"]) == 0
    numbers = json.loads(capsys.readouterr().out)
    assert (numbers["nodes"], numbers["launches"]) == (3, ["grid", "ics"])
    assert main(["run", "--job=prep", "--site=hera", "true"]) == 2
    assert "Name one of them: grid, ics." in capsys.readouterr().err


def test_a_card_of_launches_keeps_its_site_beside_nodes_and_refuses_allranks(capsys, monkeypatch):
    monkeypatch.setenv("MPIRUN_KIT_SITE", "wcoss2")
    assert main(["card", "--job=prep", "--site=hera", "--nodes=3"]) == 0
    assert "#SBATCH --nodes=3\n" in capsys.readouterr().out
    assert main(["card", "--job=prep", "--site=hera", "--allranks"]) == 2
    assert "get their sizes from the table" in capsys.readouterr().err


def test_a_card_of_launches_has_their_spares_and_drops_none_of_their_requests():
    Path("jobs.yaml").write_text(
        "jobs: {a: {nodes: 2, spares: 1}, b: {qos: x}, c: {launches: [a]}, d: {launches: [b]}}"
    )
    assert "#SBATCH --nodes=3\n" in job("c").card("1h", account="gfs")
    with pytest.raises(TableError, match="qos: b runs under the card of d"):
        job("d")


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ("time: 10m + 5", "gives no time"),
        ("time: 10m * 2h", "gives no time"),
        ("time: 10m - 1h", "must be at least 1"),
        ("time: 2 * 15", "is not a duration"),
        ("nodes: 2, ranks: 4", "stands beside"),
        ("relaunch: 1", "needs 'prepare' too"),
        ("stall: 1h", "needs 'watch' too"),
        ("spares: -1", "must be at least 0"),
        ("time: 01:00:00 + 1.5m", "01:00:00 . 1.5m gives no time"),
        ("launches: [b]", "there is no job 'b'"),
        ("launches: [a]", "has launches of its own"),
        ("launches: [c], ranks: 2", "give it to each of the launches"),
    ],
)
def test_mistakes_are_named_with_their_line(settings, text):
    Path("jobs.yaml").write_text(f"jobs:\n  c: {{}}\n  a: {{{settings}}}\n")
    with pytest.raises(TableError, match=f"line 3: .*{text}"):
        _ = job("a").policy
