"""One table of small programs, each run under a bare launcher and under the kit. It is bash, so it runs in any lab."""

import re
import shlex
import signal
from pathlib import Path

from support.machines import SUPPORT

ENDINGS = ("plain", "variables", "output", "input", "status", "fork", "system", "_exit", "exec")
# What the kit is asked for or needs, and what differs from one launch to the next or by the launcher's options.
_OWN = re.compile(
    r"variable (OMP_NUM_THREADS|MPIRUN_KIT_R(UN|ANK)|_|SHLVL|(SLURMD?|SRUN|OMPI|PMIX?|PRTE|OPAL|HYDRA|HYDI|HWLOC)_\w+"
    r"|LD_PRELOAD(?==[^:]*/libobserver.so$))=.*"
)

_FUNCTIONS = """
launch() { who=$1; shift; if [ $who = bare ]; then exec $bare "$@"; else exec $kit "$@"; fi; }
row() {
    for who in bare kit; do
        (launch $who "${@:2}" $who.$1) <<< "typed" > $who.$1.out 2> $who.$1.err; echo $? > $who.$1.status
    done
}
await() { for _ in $(seq 3000); do eval "$1" && return; sleep 0.1; done; }
have() { [ "$(cat $1.[01].up 2> /dev/null | xargs)" = "$2 $2" ]; }
signalled() {    # WHO NAME SENDER SIGNAL...
    local name=$1.$2 count=0
    set -m; launch $1 -n 2 ./as_bare signals $name < /dev/null > $name.out 2> $name.err & pid=$!; set +m
    await "have $name 0"
    for number in "${@:4}"; do
        count=$((count + 1))
        eval "$3"
        await "have $name $count || ! kill -0 $pid"
    done
    sleep 1; touch $name.go; wait $pid; echo $? > $name.status
}
"""
SENDERS = {
    "process": "kill -$number $pid",
    "group": "kill -$number -- -$pid",
    "step": "scancel --signal=$number $(squeue -hs -j $SLURM_JOB_ID -o %i | grep -E '[.][0-9]+$' | head -1)",
}


def build(install, folder="."):
    library = Path(install.python).parent.parent / "lib"
    words = SUPPORT / "as_bare.c", "-o", Path(folder, "as_bare"), f"-Wl,-rpath,{library}"
    install.run(install.tool("mpicc"), *words)


def script(install, launcher, rows=(), signals=()):
    """``signals`` are triples: bare or kit, a sender, and the numbers that it sends."""
    protocol = "pmix" if install.launcher == "openmpi" else "pmi2"
    mpiexec = install.tool("mpiexec").removeprefix("/usr/bin/")  # given a path, Open MPI puts its folder on PATH
    bare = f"srun --mpi={protocol}" if launcher == "slurm_srun" else mpiexec
    lines = [f"bare='{bare}' kit='{install.tool('mpirun-kit')} run --launcher {launcher}'", _FUNCTIONS]
    for row in rows:
        if row == "appnum":
            part = "-n 1 ./as_bare plain $who.appnum"
            lines.append(f"for who in bare kit; do (launch $who {part} : {part}); done")
        else:
            lines.append(f"row {row} -n {1 if row == 'spawn' else 2} ./as_bare {row}")
    for who, sender, numbers in signals:
        lines.append(
            f"signalled {who} {sender} {shlex.quote(SENDERS[sender])} {' '.join(str(int(n)) for n in numbers)}"
        )
    return "\n".join([*lines, ""])


def seen(folder, who, row):
    """All that a launch left, but for what its launcher said itself."""
    files = {path.name.removeprefix(f"{who}.{row}."): path.read_text() for path in Path(folder).glob(f"{who}.{row}.*")}
    found = {
        name: sorted(line for line in text.splitlines() if not _OWN.fullmatch(line)) for name, text in files.items()
    }
    return found | {"err": [line for line in found.get("err", ()) if line.startswith("error ")]}


def assert_same(folder, rows):
    for row in rows:
        bare, kit = seen(folder, "bare", row), seen(folder, "kit", row)
        assert "0" in bare, Path(folder, f"bare.{row}.err").read_text()
        assert kit == bare, row
        assert row != "status" or kit["status"] == ["3"]


def assert_each_came_once(folder, who, sender, numbers):
    found = seen(folder, who, sender)
    for rank in "01":
        assert [line for line in found[rank] if line.startswith("got ")] == sorted(f"got {int(n)}: 1" for n in numbers)
    ends_the_kit = who == "kit" and sender != "step" and signal.SIGTERM in numbers
    assert found["status"] == ["143" if ends_the_kit else "0"]
