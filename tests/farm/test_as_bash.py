"""A command file makes the files that it makes under bash."""

import os
import random
import shutil
from pathlib import Path

import pytest
from support.machines import execute, lines_of, needs

from mpirun_kit import InvalidValue
from mpirun_kit.farm import run_files, status
from mpirun_kit.shells import default_shell

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*this loop runs as one line")

HELPERS = """export FROM_FILE="sourced $V"
enter() { mkdir -p "$1"; cd "$1" || return; }
note() { echo "$1 $V $FROM_FILE" > "$2"; }
count() { N=$((N + 1)); echo $N > "$1"; }
must() { "$@" || { echo "$1 failed" >&2; exit 3; }; }
"""
CHANGES = [
    "V=@", "V='a  b'@ # it's set", 'export E="$V/@"', "unset E", "V=$(printf %03d @)", "V=$((@ << 1))", "A=(x 'y @')",
    "A+=(@)", "mkdir -p d@ && cd d@", "mkdir d@\ncd d@", "cd $TOP", 'cd "$TOP" || exit 1', "set -f", "set +f", "set -u",
    "set -o pipefail", "set -- one @", "shopt -s nullglob", "umask 027", "ulimit -S -n 2@", "IFS=:", "unset IFS",
    'source "$TOP/../helpers.sh"', '. "$TOP/../helpers.sh"\nenter e@', '[ -n "$V" ] && export E=known@',
    'if [ -z "$V" ]\nthen\n  V=first\nelse\n  V=later@\nfi', 'f() {\n  echo "new @ $1"\n}', "function f { echo @; }",
    "for each in 1 @; do V=$V$each; done", "declare -A M=([k]=@)", 'case $V in\n  a*|b) E=a ;;\n  (*) E=@ ;;\nesac',
    "echo @ > \"$TOP/n@\"\nV=$(cat \"$TOP/n@\")", "((N += @))", "V=$'two\\nlines'",
]  # fmt: skip
WORK = [
    'echo "$V" > o@', "echo $V ${E-none} $# ${1-} ${N-} > o@", 'printf "[%s]" "${A[@@]}" "${M[k]-}" > o@', "f arg > o@",
    "printenv E FROM_FILE > o@ || true", "echo none* > o@", "false | cat > o@ || echo failed >> o@",
    "sh -c 'ulimit -n' > o@",
    'for h in 000 006; do\n  echo "$V" > o@.$h\ndone', 'if true; then\n  # a comment\n\n  echo a > o@\nfi',
    "cat > o@ <<END\n$V 'done\nfi\nEND", "cat <<-'END' |\n\t$V\n\tEND\n  tr V W > o@",
    "echo 'one\ntwo' \\\n  three > o@",
    "{\n  echo a\n  echo b\n} > o@", "(\n  cd /\n  pwd\n) > o@", 'echo "$(\n  echo "in)side"\n)" > o@',
    "true &&\n  echo and > o@", "echo a#b > o@ # not \\", 'while read -r w; do\n  echo "$w"\ndone > o@ <<< "$V"',
    "sleep 0.05 && echo a > o@ &\npid=$!\nwait $pid\ncat o@ > p@", "(sleep 0.05; echo b > o@) &\nwait; cat o@ > p@",
    "(sleep 0.05; echo c > o@) & echo d > q@\nwait\ncat o@ > p@", 'basename "$0" > o@',
    "[[ a < b && ( a ) ]] && echo y > o@",
]  # fmt: skip


# These may end the file, or be refused. Work that may end it has a wait behind it, as the rule asks.
GUARDS = [
    'cp "$TOP/../helpers.sh" o@ || exit 1\nwait', "cp absent o@ || exit 1\nwait", "[ -f absent ] || exit 1",
    "[ -d . ] || exit 1", ': "${V:?}"', ': "${ABSENT:?}"', "touch g@\n[ -e g@ ] && exit 0", "must touch o@\nwait",
    "must cp absent o@\nwait", "touch o@ && exit 0\nwait", "(exit 4) &\nwait $! || exit 1", "cd . || must false",
    "if [ ! -d . ]; then exit 2; fi", "set -e\nfalse\nwait\nset +e", "touch o@ ${ABSENT:?}\nwait",
]  # fmt: skip
SHARING = [
    "N=$((N + 1)); echo $N > o@", "count o@", "touch o@.$((N++))", "let N++", "T=@; echo $T > o@", "echo ${T-} > o@",
    "export X=@; touch o@", "printenv X > o@ || true", "g() { V=g@; }\ng", "g() { local V=@; echo $V > o@; }\ng",
    "g() { touch o@; V=g@; }\ng", 'note @ o@', "A+=(@); touch o@", "for T in 1 @; do touch o@.$T; done",
    "trap 'echo $V ${T-} > \"$TOP/last\"' EXIT", "trap 'touch \"$TOP/e@\"' ERR\nfalse\nwait\ntrap - ERR",
    "trap 'exit 5' ERR\nfalse\nwait", 'source "$TOP/../job.sh" @\nsource "$TOP/../job.sh" 1@\nwait',
    'touch o@; . "$TOP/../helpers.sh"', "read -r V <<< @", "echo $LINENO > o@", "RANDOM=@\nV=$RANDOM", "wait",
    'basename "${BASH_SOURCE[0]}" > o@', "touch o@; shift", "cd - > /dev/null", 'basename "$OLDPWD" > o@',
]  # fmt: skip


def products(folder):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mode) for path in found}


def under_both(text, monkeypatch):
    """The status and the products under bash, and on a farm. A refusal has the status 2."""
    needs("bash")
    home = Path.cwd()
    Path("helpers.sh").write_text(HELPERS)
    Path("job.sh").write_text('echo "$1 $V" > "job$1"\n')
    Path("cmds").write_text(text)

    def on_a_farm():
        try:
            return run_files(home / "cmds", slots=2).returncode
        except InvalidValue:
            return 2

    outcomes = []
    for run in (lambda: execute([default_shell(), home / "cmds"], expect=None).returncode, on_a_farm):
        Path("top").mkdir()
        with monkeypatch.context() as inside:
            inside.chdir("top")
            inside.setenv("TOP", os.getcwd())
            outcomes.append((run(), products(home / "top")))
        shutil.rmtree("top")
    return outcomes


def assert_as_bash(text, monkeypatch):
    wanted, got = under_both(text, monkeypatch)
    assert (got, wanted[0]) == (wanted, 0), text
    return wanted[1]


def generated(chance, kinds, count):
    pieces = [chance.choice(chance.choice(kinds)) for _ in range(count)]
    lines = [piece.replace("@@", "\0").replace("@", str(10 + n)).replace("\0", "@") for n, piece in enumerate(pieces)]
    return "\n".join(["V=start A=(a) N=0", "declare -A M", "f() { echo old; }", *lines, ""])


SEEDS = range(int(os.environ.get("MPIRUN_KIT_TEST_EXAMPLES", 12)))


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_files(seed, monkeypatch):
    assert assert_as_bash(generated(random.Random(seed), [CHANGES, WORK], 40), monkeypatch)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_script_gives_the_products_of_bash_or_is_refused(seed, monkeypatch, record_property):
    chance = random.Random(seed)
    for _ in range(3):
        body = generated(chance, [CHANGES, CHANGES, WORK, WORK, SHARING, SHARING, SHARING, GUARDS], 10)
        text = f'cd "$TOP"\nsource ../helpers.sh\n{body}true\n'
        (bash_status, wanted), (status, got) = under_both(text, monkeypatch)
        record_property("refused", status == 2)
        assert got == ({} if status == 2 else wanted), text
        assert status or not bash_status, text


@pytest.mark.parametrize(
    "text",
    [
        "touch a\nexit 0\ntouch b",
        "touch a\n[ -e a ] && exit\ntouch b",
        "trap 'rm a' EXIT\nsleep 0.2; touch a b",
        "sh -c 'sleep 0.2; mkdir w'\ncd ./[w]\ntouch a",
        'D=w\nsh -c "sleep 0.2; mkd""ir w"\ncd $D\ntouch a',
        'eval "$(echo export A=1)"\necho $A > a',
        "sleep 0.2 && touch a &\ntrue & wait\ncp a b",
    ],
)
def test_particular_files(text, monkeypatch):
    assert assert_as_bash(text + "\n", monkeypatch)


def run(text, **options):
    Path("cmds").write_text(text + "\n")
    return run_files("cmds", **options)


def test_an_exported_function_that_changes_the_shell_holds(monkeypatch):
    monkeypatch.setenv("BASH_FUNC_module%%", '() { eval "$(echo export LOADED=$2)"; }')
    monkeypatch.setenv("BASH_FUNC_use%%", "() { local name=$1; export USED=$name; echo using; }")
    assert run("module load netcdf\nuse hdf5\nprintenv LOADED USED > got").done == 1
    assert lines_of("got") == ["netcdf", "hdf5"]


@pytest.mark.parametrize(
    "change", ["cd absent", "cd absent; A=1", "cd absent && A=1", "source absent.sh", ". ./quit.sh"]
)
def test_no_line_runs_after_a_change_that_failed(change):
    Path("quit.sh").write_text("exit 0\n")
    summary = run(f"touch before\n{change}\nrm before\nwait\nrm before", state="state")
    assert (summary.returncode, summary.done, summary.pending, os.path.exists("before")) == (1, 1, 2, True)
    assert [failure["line"] for failure in status("state")["failures"]] == [2]


@pytest.mark.parametrize("text", ["set -e\nfalse\nwait", "false &\nwait $! || exit 1", "#!/bin/bash -e\nfalse\nwait"])
def test_a_failure_stops_the_lines_after_a_wait_where_bash_would_stop(text):
    assert (run(f"{text}\ntouch after").returncode, os.path.exists("after")) == (1, False)


def test_every_piece_of_work_in_the_background_counts():
    assert run("(exit 3) & sleep 0.1 &").failures[0].status == 3
    assert run("(sleep 0.1; exit 5) & trap 'echo skill' EXIT; kill -0 $$").failures[0].status == 5
    assert run("(sleep 0.1; exit 4) & true").failures[0].status == 4


@pytest.mark.parametrize(
    "line",
    [
        "(sleep 0.3; echo late > product) & echo early",
        "(sleep 0.3; echo late) | cat > product &",
        'for n in 1; do (sleep 0.3; echo late > product) & done; echo "started $!"',
        "(sleep 0.3; echo late > product) & true || kill $!",
        "echo late | tee >(sleep 0.3; cat > product) >(cat) | cat # a comment",
        "set -eo pipefail\necho late > >(sleep 0.3; cat > product)",
    ],
)
def test_a_line_is_done_when_its_work_in_the_background_is(line):
    assert (run(line).returncode, lines_of("product")) == (0, ["late"])


@pytest.mark.parametrize(
    "line",
    [
        "sleep 300 & echo model; kill $!",
        "sleep 300 & echo model; sh -c 'kill $0' $!",
        "sleep 300 & trap 'kill $!' EXIT; echo model",
    ],
)
def test_a_line_may_stop_its_own_helper(line, capfd):
    assert (run(f"{line}\nwait").returncode, capfd.readouterr().out) == (0, "model\n")


def test_a_line_that_feeds_a_process_keeps_its_output_and_its_status(capfd):
    assert run("echo x | tee >(tr x y >&2); exit 5").failures[0].status == 5
    assert capfd.readouterr()[:] == ("x\n", "y\n")


def test_a_line_of_work_keeps_its_changes_to_itself_as_under_cfp():
    Path("a").mkdir()
    assert run("cd a; touch one\ncd a && touch two; cd ..\nX=1; touch x$X\nX=2; touch x$X; export err=$?").done == 4
    assert products(".").keys() == {"cmds", "a/one", "a/two", "x1", "x2"}


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("touch ran && cd /\nls", "line 1 does work and has cd /"),
        ("touch ran; export A=1\nls", "has export A=1"),
        ("A=1; touch ran\necho $A", "line 2 names A, which line 1 sets"),
        ("f() { true; }; touch ran\nf", "line 2 names f"),
        ("touch ran &\npid=$!\nkill $pid", "line 3 names pid"),
        ("#!/bin/ksh\ncd /\ntouch ran", "only bash"),
    ],
)
def test_a_change_that_cannot_hold_is_refused(text, named):
    with pytest.raises(InvalidValue, match=named):
        run(text)
    assert not os.path.exists("ran")


@pytest.mark.parametrize(
    ("before", "after", "reused"),
    [
        ("export E=1", "export E=2", 0),
        ("true", "export E=2", 0),
        ("V=1", "V=2", 0),
        ("f() { echo 1; }", "f() { echo 2; }", 0),
        ("cd .", "mkdir d && cd d", 0),
        ("OTHER=1", "OTHER=2", 1),
        ("g() { echo 1; }", "set -x", 1),
        ("export TMPDIR=/tmp", "export TMPDIR=/var/tmp", 1),
    ],
)
def test_what_the_file_has_set_counts_for_resuming(before, after, reused):
    line = "f 2> /dev/null || echo $V"
    assert run(f"{before}\n{line}", state="state").returncode == 0
    assert run(f"{after}\n{line}", state="state").reused == reused
    assert run_files("cmds", state="state").reused == 1


def test_a_value_that_the_file_sets_is_in_no_command_line_and_not_in_the_journal():
    Path("secrets.sh").write_text("TOKEN=hunter2\n")
    run("source secrets.sh\ncat /proc/$$/cmdline > words; echo $TOKEN > got", state="state")
    assert lines_of("got") == ["hunter2"]
    assert b"hunter2" not in Path("words").read_bytes() + Path("state/journal.jsonl").read_bytes()


def test_a_dry_run_makes_no_directory():
    assert (run("mkdir w && cd w\ntouch a", dry_run=True).pending, os.listdir()) == (1, ["cmds"])


def test_mpiserial_follows_the_same_rules(kit):
    Path("w").mkdir()
    Path("cmds").write_text("cd w\nfor n in 1 2; do\n touch $n\ndone\n")
    kit.run(kit.tool("mpiserial"), "-m", "cmds")
    assert sorted(os.listdir("w")) == ["1", "2"]


def test_the_logs_of_finished_lines_follow_their_numbers():
    run("echo alpha\necho beta", state="state", logs="logs/{line}.log")
    run("echo first\necho alpha\necho beta", state="state", logs="logs/{line}.log")
    assert [lines_of(f"logs/{number}.log") for number in (1, 2, 3)] == [["first"], ["alpha"], ["beta"]]


@pytest.mark.parametrize("start", ["mkdir -p out\ncd out", "mkdir out && cd out"])
def test_lines_run_again_in_a_directory_that_was_removed(start):
    Path("cmds").write_text(f"{start}\necho made > product; echo ran >> ../ran\n")
    for is_removed in (False, False, True, False):
        if is_removed:
            shutil.rmtree("out")
        assert run_files("cmds", state="state").returncode == 0
        assert Path("out/product").read_text() == "made\n"
    assert Path("ran").read_text() == "ran\n" * 2


def test_bash_gives_the_number_of_a_line_that_cannot_change_the_shell(capfd):
    Path("cmds").write_text("set -u\n\ncd nowhere\ntrue\n")
    assert run_files("cmds").returncode == 1
    assert "cmds: line 3: cd: nowhere" in capfd.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "mkdir -p w; cd w; pwd\ntouch o",
        'echo "export RES=C96" > cfg\nsource ./cfg && echo loaded\necho "$RES" > o',
        "case 00 in 00) export FH=384; echo long;; esac\nprintenv FH > o",
        ": ${RES:=C96}\neval export CASE=$RES\nprintenv CASE > o",
        "if grep -q root /etc/passwd; then NT=12; fi\necho ${NT:-1} > o",
        "touch o\ngrep -q none /dev/null || exit 0\ntouch never",
        "barrier() { wait; }\n(sleep 0.3; echo a > a) &\nbarrier\ncat a > o",
        "post() { (sleep 0.3; echo $1 > a) & }\npost 1\nwait\ncat a > o",
        "nohup sh -c 'sleep 0.3; echo a > a' > /dev/null 2>&1 &\nwait\ncat a > o",
        'eval "(sleep 0.3; echo a > a) &"\nwait\ncat a > o',
        "fail() { uname; exit 1; }\nmkdir w\ncd w || fail\ntouch o",
        "post() { local h=$1; cd $TOP; echo $h > o$h; }\npost 1\npost 2",
        "touch a; set +x\ntouch o",
        "export DATA=$PWD/w; mkdir -p $DATA\nsh -c 'touch $DATA/o'",
        "PATH=/nowhere:$PATH; hash -r\nprintenv PATH > o",
        "touch o done\nif [ -f done ]; then echo skip >> log; exit 0; fi\nrm o",
        "mkdir -p run/w\nwait\nsleep 0.2; rm -r run\nmkdir -p run/w && cd run/w\ntouch o",
        "mkdir -p a/x b/x; ln -s a now\nwait\nsleep 0.2; ln -sfn b now\ncd now/x\ntouch o",
        "echo old,1 > now\nwait\nsleep 0.2; echo new,2 > now\nc=$(cut -d, -f1 now)\necho $c > o",
        "shopt -s expand_aliases\nalias use='export X=1'\nuse\nprintenv X > o",
        "SECONDS=100\necho $((SECONDS >= 100)) > o",
        "export mem=1; sh -c 'echo $mem' > a\necho running mem 2 > o",
        'pids=()\ntouch a & pids+=($!)\ntouch o & pids+=($!)\nfor p in "${pids[@]}"; do wait $p || exit 1; done',
        "n=$(grep -c none /dev/null)\nunalias cp 2> /dev/null\necho $n > o",
    ],
)
def test_idioms_of_workflow_scripts(text, monkeypatch):
    assert assert_as_bash(text, monkeypatch)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("enter() { rm -rf $1; mkdir $1; cd $1; }\nenter w\ntouch o", "has cd"),
        ("prepare() { touch x; RES=C96; }\nprepare\necho ${RES:-C48} > o", "names RES, which line 2 sets"),
        ("n=0\nfor f in a b; do touch $f; n=$((n+1)); done\necho $((n*2)) > o", "names n, which line 2 sets"),
        ("i=0\ntouch f.$((i++))\ntouch f.$((i++))", "names i, which line 2 sets"),
        ("mkdir w\ncd $_", r"asks for \$_"),
        ("false | cat\necho ${PIPESTATUS[0]} > o", r"asks for \$PIPESTATUS"),
        ("echo a > tmp.$$\nwait\nsort tmp.$$ > o", r"names tmp.\$\$, as line 1 does"),
    ],
)
def test_what_one_line_cannot_pass_to_another_is_refused(text, why):
    with pytest.raises(InvalidValue, match=why):
        run(text)
    assert os.listdir() == ["cmds"]


def test_each_line_may_have_a_scratch_file_named_by_its_pid():
    assert run("echo a > t.$$; mv t.$$ a\nrm -f t.$$; cp cmds t.$$; mv t.$$ b").done == 2


def test_the_exit_trap_has_the_farms_status_and_can_fail_it_but_is_no_part_of_a_dry_run():
    trap = "trap 'echo $? >> statuses; test -e archive || exit 7' EXIT"
    run(f"{trap}\ntrue", dry_run=True)
    assert run(f"{trap}\nfalse").returncode == 1
    summary = run(f"{trap}\ntrue")
    assert (summary.returncode, summary.notes) == (1, ("The EXIT trap of cmds exited with status 7.",))
    Path("archive").touch()
    assert (run(f"{trap}\ntrue").returncode, lines_of("statuses")) == (0, ["1", "0", "0"])
