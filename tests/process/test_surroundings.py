"""What a command inherits, and what the machine's other users and processes see of it."""

import os
import sys
from pathlib import Path

import pytest
from support.machines import assert_nothing_left, needs, until

from mpirun_kit import CommandTimeout, exe, runstr

SECRETS = """
    from mpirun_kit import *
    from mpirun_kit.farm import Farm

    odd = {"TOKEN": "made-" + "up $x 'a'\\n", "a.b'c": "made-" + "up", "UID": "made-" + "up"}
    show = exe("printenv")[list(odd)].env(**odd)
    expected = "".join(value + "\\n" for value in odd.values())
    leaks = exe("sh")["-c", "cat; env | grep MPIRUN_KIT_VALUE; :"]
    assert runstr(mpi(leaks) + mpi(show)) == expected
    assert runstr(mpirun(mpi("printenv")[list(odd)]).env(**odd)) == expected
    assert runstr(mpirun(mpiserial(show | leaks))) == expected
    with Farm(slots=1) as farm:
        farm.add((show | leaks) > "piped").result()
        farm.add(show.clearenv().env(**odd) > "cleared").result()
    assert open("piped").read() == open("cleared").read() == expected
    until_probed = exe("sh")["-c", "until [ -s probed ]; do sleep 0.2; done"]
    checkrun(until_probed, watch=Watch(0.1, probe=show > "probed"), timeout=60)
"""


def test_no_value_of_a_variable_is_in_any_command_line(any_mpi):
    needs("strace")
    any_mpi.script(
        SECRETS, via=("strace", "--follow-forks", "--seccomp-bpf", "-s", 9999, "-e", "execve", "-o", "trace")
    )
    trace = Path("trace").read_text()
    assert trace.count('"printenv"') >= 5 and "made-up" not in trace


def test_a_rank_with_a_script_keeps_exported_functions(any_mpi):
    words = "run", "--cd", "/", "bash", "-c", "module", ":", "true"
    assert any_mpi.cli(*words, env={"BASH_FUNC_module%%": "() { echo loaded; }"}).stdout == "loaded\n"


def test_an_export_beats_the_site_everywhere(any_mpi):
    Path("site.yaml").write_text("env: {EXPORTED: site, OTHER: site}")
    script = """
        from mpirun_kit import *
        from mpirun_kit.farm import Farm
        show = exe("sh")["-c", "echo $EXPORTED $OTHER"]
        for job in (show, mpi(show), mpirun(mpiserial(show))):
            checkrun(job)
        with Farm(slots=1) as farm:
            farm.add(show).result()
    """
    printed = any_mpi.script(script, env={"MPIRUN_KIT_SITE": "site.yaml", "EXPORTED": "user"}).stdout
    assert printed == "user site\n" * 4


@pytest.mark.parametrize(
    "command",
    [
        exe("sh")["-c", "sleep 100 & echo hi"].clearenv(),
        exe("sh")["-c", "env -i sleep 100 & echo hi"],
        exe("sh")["-c", "(sleep 100 > /dev/null &); sleep 100"].clearenv(),
    ],
    ids=range(3),
)
def test_a_timeout_ends_orphans_that_have_no_environment(command):
    with pytest.raises(CommandTimeout):
        runstr(command, timeout=0.5)
    assert_nothing_left()


def test_agents_start_with_the_kit_on_a_safe_path(kit):
    [site] = (folder for folder in sys.path if folder.endswith("site-packages") and folder.startswith(sys.prefix))
    Path("lines").write_text("echo ran\n")
    env = {"PYTHONSAFEPATH": 1, "PYTHONPATH": site}
    assert kit.run(sys._base_executable, "-m", "mpirun_kit", "farm", "lines", env=env).stdout == "ran\n"


HOLD = "grep Cpus_allowed_list /proc/self/status | cut -f2 > $0.new; mv $0.new $0; until [ -e go ]; do sleep 0.05; done"
FARM = "import sys; from mpirun_kit import exe; from mpirun_kit.farm import Farm\n"
FARM += "with Farm({}) as farm: farm.add(exe('sh')[sys.argv[1:]]).result()"


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is one CPU")
@pytest.mark.parametrize("kinds", ["run run", "run farm", "farm run", "farm farm", "slot slot", "slot run"])
def test_separate_processes_are_not_pinned_to_one_core(any_mpi, kinds):
    words = {
        "run": (any_mpi.tool("mpirun-kit"), "run", "-n", 1, "sh"),
        "farm": (any_mpi.python, "-c", FARM.format("")),
        "slot": (any_mpi.python, "-c", FARM.format("slots=1")),
    }
    first, second = (words[kind] for kind in kinds.split())
    with any_mpi.start(*first, "-c", HOLD, "a") as one:
        until(Path("a").exists)
        with any_mpi.start(*second, "-c", HOLD, "b") as other:
            until(Path("b").exists)
            Path("go").touch()
            assert (one.wait(60), other.wait(60)) == (0, 0)
    assert Path("a").read_text() != Path("b").read_text()
    assert os.listdir(os.environ["MPIRUN_KIT_CLAIMS"]) == []


@pytest.mark.parametrize("first", [None, "C", "C.UTF-8"])
def test_pythons_own_locale_reaches_no_rank_or_line(any_mpi, monkeypatch, first):
    for name in [name for name in os.environ if name.startswith(("LC_", "LANG"))]:
        monkeypatch.delenv(name)
    env, show = {"LC_CTYPE": first} if first else {}, "echo ${LC_CTYPE-None}"
    Path("lines").write_text(f"sh -c '{show}'\n")
    assert any_mpi.cli("run", "sh", "-c", show, env=env).stdout == f"{first}\n"
    assert any_mpi.cli("farm", "lines", env=env).stdout == f"{first}\n"


@pytest.mark.parametrize(
    ("of_site", "expected"), [("/opt/site:/bin", "{}:/opt/site"), ("/opt/site:$PATH", "/opt/site:{}")]
)
def test_a_sites_folders_join_the_exported_path(any_mpi, of_site, expected):
    Path("site.yaml").write_text(f"env: {{PATH: '{of_site}'}}\n")
    Path("lines").write_text("printenv PATH\n")
    env = {"PATH": "/usr/bin:/bin", "MPIRUN_KIT_SITE": "site.yaml"}
    for words in (("run", "printenv", "PATH"), ("farm", "lines")):
        assert any_mpi.cli(*words, env=env).stdout == expected.format(env["PATH"]) + "\n"


def test_a_variable_can_be_named_without_its_value(any_mpi):
    assert any_mpi.cli("run", "--env", "TOKEN", "printenv", "TOKEN", env={"TOKEN": "a=b"}).stdout == "a=b\n"
    assert "TOKEN: it is not exported" in any_mpi.cli("run", "--env", "TOKEN", "true", expect=2).stderr


def test_a_prefix_in_one_word_gets_the_command_lines_advice(any_mpi):
    assert "its own --prefix" in any_mpi.cli("run", "--prefix=nice -n 1", "true", expect=127).stderr
