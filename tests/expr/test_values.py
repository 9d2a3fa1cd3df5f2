import copy
import pickle
import subprocess
import warnings
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mpirun_kit
from mpirun_kit import (
    InvalidRunArgument,
    InvalidValue,
    MPIAllRanksError,
    MPIMixed,
    MpirunKitWarning,
    exe,
    mpi,
    mpirun,
    mpiserial,
    openmp,
    prog,
    run,
    runstr,
)

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12) | st.sampled_from(
    ["", "'", '"', "`id`", "$(id)", "-n", "a\nb", "\\", "%s", "!x", "*", "~", "a=b"]
)
a, b = mpi("a"), mpi("b")
EXPRESSIONS = [
    exe("p")["x y", 2].env(B=1, A="2").cd("d").err("e", append=True) >> "o",
    (exe("p").clearenv().env(**{"odd%": "1"}) << "text") | openmp(exe("q"), 3),
    mpirun(openmp(a, 2).rpn(2).cpus(4).gpus(1).turbo() * 4 + (b.addlocalopt("-x") + a.cd("m")) * 3, label_io=True)
    >= "l",
    mpirun(openmp(a), allranks=True, launcher="hydra").env(X=1),
    mpiserial(exe("a") > "o") * 2 + mpiserial(exe("b").cd("m")),
]


@pytest.mark.parametrize("expression", EXPRESSIONS, ids=repr)
def test_values_survive_repr_pickle_and_copy(expression):
    for twin in (
        eval(repr(expression), {name: getattr(mpirun_kit, name) for name in mpirun_kit.__all__}),
        pickle.loads(pickle.dumps(expression)),
        copy.deepcopy(expression),
    ):
        assert twin == expression
        assert hash(twin) == hash(expression)


@pytest.mark.parametrize(
    ("value", "word"),
    [(-87.123456, "-87.123456"), (2024091612.0, "2024091612"), (1e-7, "1e-07"), (Decimal("1.50"), "1.50"), (2.0, "2")],
)
def test_numbers_keep_their_digits(value, word):
    assert list(exe("p")[value].args()) == ["p", word]


@pytest.mark.parametrize(
    "value", [None, [1, [None]], "a\0b", exe("q"), object(), slice(1, 2)], ids=lambda v: type(v).__name__
)
def test_junk_is_not_an_argument(value):
    with pytest.raises(InvalidRunArgument):
        exe("p")[value]


def test_a_list_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(InvalidRunArgument, match="nested"):
        exe("p")[loop]


def test_equality_sees_every_setting():
    variants = [
        a,
        a["x"],
        a.env(X=1),
        a.cd("m"),
        a.rpn(1),
        a.cpus(2),
        a.gpus(1),
        a.turbo(),
        openmp(a, 2),
        a.addlocalopt("-x"),
    ]
    assert len(set(variants)) == len(list(sum(variants).groups())) == len(variants)
    assert exe("p").cd("m1") != exe("p").cd("m2")
    assert (a + b) * 2 == a + b + a + b != a * 2 + b * 2
    assert a * 1 == a
    assert a * 0 + b == b


def test_order_is_kept_and_settings_reach_every_group():
    assert [(rank.argv[0], n) for rank, n in ((a + b + a) * 2).groups()] == [
        ("a", 1),
        ("b", 1),
        ("a", 2),
        ("b", 1),
        ("a", 1),
    ]
    assert (a * 2 + b * 4).rpn(3).ranks_per_node == 3
    assert [rank.threads for rank, _ in (openmp(a * 2, 2) + openmp(a * 2, 3)).groups()] == [2, 3]
    assert openmp(mpirun(a * 2 + b), 4).threads == 4


def test_huge_counts_and_long_sums_are_cheap():
    assert ((a + b) * 1_000_000_000).nranks() == 2_000_000_000
    assert (a + b) * 1_000_000_000 == (a + b) * 1_000_000_000
    total = sum(mpi("p")[n] for n in range(20_000))
    assert len(list(pickle.loads(pickle.dumps(total.env(X=1))).groups())) == 20_000
    with pytest.raises(InvalidValue, match="more than MPI can number"):
        a * 10**12


def test_refusals_name_the_request():
    with pytest.raises(MPIMixed, match="mpiserial"):
        a + mpiserial(exe("b"))
    with pytest.raises(MPIAllRanksError, match="allranks"):
        mpirun(a * 2, allranks=True)
    with pytest.raises(AttributeError):
        (a * 2).turbomode = True
    with pytest.raises(TypeError, match="nonsense"):
        exe("a", nonsense=1)


def test_a_change_that_is_used_or_comes_too_late_is_no_slip():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        base = exe("true")
        assert run(base.env(X=1)) == run(base) == run(base.env(X=1).cd("/")) == run(base) == 0
        base.env(never="run")


@pytest.mark.parametrize(
    "slip", ["cmd.cd('/')", "cmd.env(A=1).cd('/')", "cmd['x']", "cmd > 'log'", "openmp(cmd, 2)", "(lambda: +cmd)()"]
)
@pytest.mark.parametrize("use", ["run(cmd)", "run(cmd['later'])", "mpi(cmd)"])
def test_a_discarded_change_is_an_error(slip, use):
    with pytest.raises(mpirun_kit.ProgSyntaxError, match="was never used"):
        exec(f"cmd = exe('touch')['ran']\n{slip}\n{use}", dict(globals()))
    assert not Path("ran").exists()


def test_an_alternative_that_is_not_chosen_only_warns():
    def choose(command):
        choices = {"debug": command.env(DEBUG=1), "plain": command}
        return choices["plain"]

    with pytest.warns(MpirunKitWarning, match=r"cmd = cmd\.env"):
        assert run(choose(exe("true"))) == 0


def shell(text, name="sh"):
    return subprocess.run([name, "-c", text], capture_output=True, timeout=30, check=False)


@settings(max_examples=60)
@given(st.lists(TEXT, max_size=4), TEXT, TEXT)
def test_shell_text_does_what_running_does(args, value, text):
    command = (exe("sh")["-c", 'printf "[%s]" "$V" "$@"; cat', "sh", args].env(V=value) << text) | exe("cat")
    assert shell(command.to_shell()).stdout.decode() == runstr(command)
    assert shell("printf %s " + prog.shbackslash(value)).stdout.decode() == value


@pytest.mark.parametrize("name", ["sh", "bash"])
@pytest.mark.parametrize(
    ("command", "status"),
    [
        (exe("sh")["-c", "exit 3"] | exe("cat"), 3),
        (exe("yes") | exe("head")["-1"], 0),
        (exe("true") | exe("sh")["-c", "exit 4"] | exe("true"), 4),
        (exe("exit")[3], 127),
        (exe("X=1"), 127),
    ],
    ids=repr,
)
def test_shell_text_has_the_same_status(command, status, name):
    assert run(command) == shell(command.to_shell(), name).returncode == status


def test_shell_text_redirects_in_the_callers_directory():
    Path("-d").mkdir()
    shell(((exe("sh")["-c", "basename -- $PWD; env"].cd("-d").clearenv().env(X=1)) > "out").to_shell())
    assert Path("out").read_text().startswith("-d\n")
    assert "X=1" in Path("out").read_text()
    assert "XDG_CONFIG_HOME" not in Path("out").read_text()
    assert shell((exe("cat") << b"a\0\\n").to_shell()).stdout == b"a\0\\n"
