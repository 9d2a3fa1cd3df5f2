"""Random shell scripts, through random edits, deletions, failures and kills, on real farms and real files."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.machines import THIS, execute

from mpirun_kit.farm import run_files

SOURCES = {"a": "0", "b": "0", "which": "a", "obs/1.dat": "0", "obs/2.dat": "0"}
READS = (
    "cat {file}",
    "cat < {file}",
    'name={file}; cat "$(echo $name | rev | rev)"',
    "ln -sf {file} link{own}; cat link{own}; rm link{own}",
    "ln -sf {file} link{own}; cat link{own}",
    'cat "$(cat which)"',
    "cat obs/*.dat",
    "ls obs",
    "[ ! -e option ] || cat option",
    "cat current",
    "cat /dev/null made{earlier}/*.txt 2> /dev/null",
)
WRITES = (
    "{{ echo half; trouble; echo $sum; }} > {file}",
    "echo $sum > {file}.part; trouble; mv {file}.part {file}",
    "rm -f {file}; echo one >> {file}; trouble; echo $sum >> {file}",
    "mkdir -p work{own}; echo $sum > work{own}/x; trouble; cp work{own}/x {file}; rm -r work{own}",
)
# Its flag lies where the observer does not look.
TROUBLE = """
trouble() {{
    [ -e {flag} ] && read -r line how < {flag} && [ $line = {own} ] && rm {flag} || return 0
    [ $how = fail ] || {{ kill -9 $(cat {flag}.pid); sleep 60; }}
    exit 1
}}"""


def scripts_of(phases):
    """The lines of the command file, and the text of each script. Only a phase of one line changes others' files."""
    lines, scripts, alive = [], [], ["a", "b"]
    for phase, (kind, steps) in enumerate(phases):
        made, products = [], alive[2:]
        if kind == "make" or not products:
            lines += [f"mkdir -p made{phase}", "wait"]
        for reads, write in steps if kind == "make" or not products else steps[:1]:
            own = len(scripts)
            texts = (READS[how].format(file=alive[at % len(alive)], own=own, earlier=phase - 1) for how, at in reads)
            text = f"sum=$({{ echo $VERSION; {'; '.join(texts)}; }} | cksum)\n"
            if kind == "make" or not products:
                made.append(f"made{phase}/{own}.txt")
                text += WRITES[write % len(WRITES)].format(file=made[-1], own=own)
            elif kind == "change":
                text += f'sed -i "s/$/ $sum/" {products[write % len(products)]}; trouble'
            elif kind == "replace":
                text += f"echo $sum > {products[write % len(products)]}; trouble"
            else:
                alive.remove(gone := products[write % len(products)])
                text = f"rm {gone} || exit; trouble"
            scripts.append(text)
            lines.append(f"bash step{own}.sh")
        alive += made
        lines.append("wait")
    return lines, scripts


def files_in(folder):
    paths = (path for path in Path(folder).rglob("[!.]*") if "state" not in path.parts and not path.is_dir())
    return {
        str(path.relative_to(folder)): os.readlink(path) if path.is_symlink() else path.read_text() for path in paths
    }


class Case:
    def __init__(self, phases, flag):
        self.lines, self.scripts = scripts_of(phases)
        self.flag = flag
        os.mkdir("obs")
        os.symlink("a", "current")
        for name, text in SOURCES.items():
            Path(name).write_text(text)
        Path("cmds").write_text("\n".join(self.lines) + "\n")
        for own in range(len(self.scripts)):
            self.edit_script(own, 0)

    def edit_script(self, own, version):
        trouble = TROUBLE.format(flag=self.flag, own=own)
        Path(f"step{own}.sh").write_text(f"VERSION={version}{trouble}\n{self.scripts[own]}\n")

    def fresh_files(self):
        shutil.rmtree("../fresh", ignore_errors=True)
        shutil.copytree(
            ".", "../fresh", symlinks=True, ignore=shutil.ignore_patterns("state", "made*", "link*", "work*")
        )
        execute(["bash", "cmds"], cwd="../fresh")
        return files_in("../fresh")

    def run_and_check(self, **options):
        summary = run_files("cmds", state="state", slots=2, **options)
        Path(self.flag).unlink(missing_ok=True)
        assert summary.returncode == 0, summary
        assert files_in(".") == self.fresh_files()
        again = run_files("cmds", state="state", slots=2)
        assert (again.returncode, again.reused) == (0, again.done)

    def apply(self, change, choice, value):
        own, products = choice % len(self.scripts), sorted(Path().glob("made*/*.txt"))
        if change == "edit a source":
            Path(("a", "b", "obs/1.dat")[choice % 3]).write_text(str(value % 3))
        elif change == "choose another":
            Path("which").write_text("ab"[choice % 2])
            os.unlink("current")
            os.symlink("ab"[value % 2], "current")
        elif change == "add or remove":
            path = Path(("option", "obs/2.dat", "obs/3.dat")[choice % 3])
            path.unlink() if path.exists() else path.write_text("new")
        elif change == "delete a product" and products:
            product = products[choice % len(products)]
            product.unlink() if value % 3 else shutil.rmtree(product.parent)
        elif change == "spoil a product" and products:
            products[choice % len(products)].write_text("spoilt")
        elif change in ("edit a script", "kill", "fail", "retry"):
            self.edit_script(own, value % 3)
        if change in ("kill", "fail", "retry"):
            Path(self.flag).write_text(f"{own} {'kill' if change == 'kill' else 'fail'}\n")
        if change in ("kill", "fail"):
            farm = f"echo $$ > {self.flag}.pid; exec {THIS.tool('mpirun-kit')} farm cmds --state state -j 2"
            execute(["sh", "-c", farm], expect=None)
            Path(self.flag).unlink(missing_ok=True)
        elif change in ("retry", "resume"):
            self.run_and_check(retries=int(change == "retry"))


CHOICE = st.integers(0, 30)
STEP = st.tuples(st.lists(st.tuples(st.integers(0, len(READS) - 1), CHOICE), min_size=1, max_size=3), CHOICE)
KIND = st.sampled_from(["make", "make", "change", "replace", "remove", "remove"])
PHASES = st.lists(st.tuples(KIND, st.lists(STEP, min_size=1, max_size=2)), min_size=2, max_size=5)
CHANGES = "edit a source", "edit a script", "choose another", "add or remove", "delete a product", "spoil a product"
HISTORY = st.lists(
    st.tuples(st.sampled_from([*CHANGES, "kill", "fail", "retry", "resume"]), CHOICE, CHOICE), min_size=2, max_size=6
)
EXAMPLES = int(os.environ.get("MPIRUN_KIT_TEST_EXAMPLES", 25))


@pytest.mark.slow
def test_a_run_that_succeeds_has_the_files_of_a_fresh_one_and_the_next_repeats_nothing(monkeypatch):
    top, flag = os.getcwd(), f"/dev/shm/trouble.{os.getpid()}"

    @settings(max_examples=EXAMPLES, print_blob=True)
    @given(PHASES, HISTORY)
    def check(phases, history):
        os.mkdir(folder := Path(tempfile.mkdtemp(dir=top), "case"))
        monkeypatch.chdir(folder)
        case = Case(phases, flag)
        for change in (("resume", 0, 0), *history, ("resume", 0, 0)):
            case.apply(*change)

    try:
        check()
    finally:
        for path in (flag, f"{flag}.pid"):
            Path(path).unlink(missing_ok=True)
