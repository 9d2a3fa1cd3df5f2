"""Command files that wait at a gate, and what a test then asks of their farm."""

import collections
import json
import os
import re
import shlex
from pathlib import Path

from support.machines import assert_nothing_left, execute, lines_of, processes_here, until

from mpirun_kit.farm import status
from mpirun_kit.farm.report.history import replay
from mpirun_kit.farm.report.status import files_of as status_files

FARM = ("farm", "cmds", "--state", "state")
SILENCE = 10  # seconds. A healthy node of a busy machine may be silent for a few
SHORT_JOB = 45  # seconds. A farm works for 15 of them, and has the rest to stop in
MPI_TASKS = """
    import sys
    from mpirun_kit import mpi
    from mpirun_kit.farm import Farm
    size = "from mpi4py import MPI; w = MPI.COMM_WORLD; size = w.allreduce(1); w.rank or print(size)"
    with Farm() as farm:
        for ranks in (2, 10):
            farm.add(mpi(sys.executable)["-c", size] * ranks)
        farm.add(mpi("true") * 24)
        print(sum(farm.map(abs, range(-100, 0))))
"""


def write_lines(count, gate_from):
    """The lines from ``gate_from`` on wait for the file go."""
    gate = "until [ -e go ]; do sleep 0.2; done; "
    Path("cmds").write_text("".join(f"{gate * (n >= gate_from)}echo {n} $(hostname) >> ran\n" for n in range(count)))


def long_lines(count):
    """Each says where it begins, and waits for the file go."""
    line = "echo {0} $(hostname) >> began; until [ -e go ]; do sleep 0.2; done; echo {0} >> ran\n"
    Path("cmds").write_text("".join(map(line.format, range(count))))


def assert_only_these_began_again(count, *hosts):
    """Each of the ``long_lines`` has ended once, and began again only where it had last begun on one of the hosts."""
    places = collections.defaultdict(list)
    for number, host in map(str.split, lines_of("began")):
        places[number].append(host)
    assert {host for own in places.values() for host in own[:-1]} == set(hosts)
    assert sorted(map(int, lines_of("ran"))) == list(range(count))
    assert_nothing_left()


def wait_for(done, running):
    def reached():
        counts = status("state") if os.path.exists("state/journal.jsonl") else {}
        return (counts.get("done"), counts.get("running")) == (done, running)

    until(reached, 90, lambda: str(status("state")))


def assert_each_ran(count, once):
    runs = collections.Counter(int(line.split()[0]) for line in lines_of("ran"))
    assert sorted(runs) == list(range(count))
    assert {runs[n] for n in range(once)} == {1}
    assert status("state")["done"] == count
    assert_nothing_left()


def files_of(task):
    """What ``status --files`` says was last done to each."""
    return {line[12:]: line[:12].strip() for line in status_files(replay("state"), str(task))}


def agents(host=None):
    """The processes that start the tasks. A launched one is a fork of the process that beats for it."""
    found = [p for p in processes_here() if re.search(r"agent\.(serve|heartbeat)", " ".join(p.words[2:3]))]
    parents = {p.parent_pid for p in found}
    found = [p for p in found if p.words[1] == "-c" and p.pid not in parents]
    return [p for p in found if host is None or host == host_of(p)]


def host_of(process):
    return execute(["nsenter", "--uts", "--target", process.pid, "hostname"], expect=None).stdout.strip()


def copies():
    """The processes of the mpirun-kit command. Their children, which have the same words until they exec, are not."""
    found = {p.pid: p for p in processes_here() if "".join(p.words[1:2]).endswith("/mpirun-kit")}
    return [p for p in found.values() if p.parent_pid not in found]


def notes(kind):
    return [r["message"] for r in map(json.loads, lines_of("state/journal.jsonl")) if r.get("kind") == kind]


LISTENING_LINE = "trap 'echo USR1 >> heard' USR1; echo >> began; until [ -e go ]; do sleep 0.1 & wait; done; true\n"
EACH_HEARD_ONCE = "status 0, began 2, heard 2"


def warned_farm(install, launcher):
    """The text of a Slurm job on two nodes, whose steps get SIGUSR1 as from sbatch --signal."""
    return f"""
        touch began heard; printf %s {shlex.quote(LISTENING_LINE * 2)} > cmds
        {install.tool("mpirun-kit")} farm cmds --launcher {launcher} & farm=$!
        await() {{ while [ $(wc -l < $1) -lt 2 ] && kill -0 $farm; do sleep 0.5; done; }}
        await began; scancel --signal=USR1 $SLURM_JOB_ID; await heard; sleep 3; touch go; wait $farm
        echo status $?, began $(wc -l < began), heard $(wc -l < heard)
    """
