"""Runs a farm on 100 real agents, kills ten of them, and prints what became of it.

Start it in network, mount and hostname namespaces of its own. Each node gets further ones, and Hydra starts the agents.
"""

import contextlib
import csv
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from datetime import datetime
from pathlib import Path

from mpirun_kit.farm import run_files
from mpirun_kit.plugin import Allocation, Host, hookimpl, register
from mpirun_kit.process import proc_table

NODES, SLOTS, LOST, ROUNDS = 100, 16, 10, 6
SHORTEST, LONGEST = 10, 20  # seconds of a line
NAMES = [f"n{number}" for number in range(1, NODES + 1)]
REMOTE_SHELL = """#!/bin/sh
while case $1 in -*) ;; *) false ;; esac; do shift; done
holder=$(cat "$(dirname "$0")/$1.pid"); shift
exec nsenter --net --uts --target "$holder" sh -c "$*"
"""


def shell(text):
    subprocess.run(["sh", "-ec", text], check=True, timeout=120)


def start_nodes(stack):
    """A process holds each node's namespaces until ``stack`` closes its input."""
    hosts = [f"10.78.0.{number} {name}" for number, name in enumerate(["login", *NAMES], 1)]
    Path("hosts").write_text("\n".join(["127.0.0.1 localhost", *hosts, ""]))
    shell("mount --bind hosts /etc/hosts; hostname login; ip link set lo up; ip link add lab type bridge")
    shell("ip address add 10.78.0.1/24 dev lab; ip link set lab up")
    for number, name in enumerate(NAMES, 2):
        words = ["unshare", "--net", "--uts", "sh", "-c", f"hostname {name}; echo; exec cat"]
        holder = stack.enter_context(subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        holder.stdout.readline()
        Path(f"{name}.pid").write_text(str(holder.pid))
        inside = f"ip address add 10.78.0.{number}/24 dev eth0; ip link set eth0 up; ip link set lo up"
        shell(f"ip link add {name} up master lab type veth peer eth0 netns {holder.pid}")
        shell(f"nsenter --net --target {holder.pid} sh -ec '{inside}'")


def agents():
    """Each is the parent of its node's lines, or of the resident shells that run them."""
    table = proc_table.living()
    ours = [table[pid] for pid in proc_table.Ancestry(table.values()).family([os.getpid()])]
    parents = [table[process.parent] for process in ours if process.name == b"sleep"]
    return sorted({parent.parent if parent.name == b"bash" else parent.pid for parent in parents})


def kill_some(chance, ended):
    while len(found := agents()) < NODES and not ended.wait(5):
        pass
    for pid in chance.sample(found, LOST):
        if not ended.wait(3):
            os.kill(pid, signal.SIGKILL)


class Hosts:
    @hookimpl
    def mpirun_kit_allocation(self, environ):
        return Allocation("lab", tuple(Host(name, SLOTS) for name in NAMES), "the benchmark's nodes")


def busy_share():
    """Between the start of the last slot's first line and that of the last line. Work that was lost counts as idle."""
    listing = subprocess.check_output(
        [Path(sys.executable).with_name("mpirun-kit"), "status", "state", "--csv"], text=True
    )
    spans = sorted(times_of(row) for row in csv.DictReader(listing.splitlines()))
    first, last = spans[NODES * SLOTS - LOST * SLOTS][0], spans[-1][0]
    return sum(max(0, min(end, last) - max(start, first)) for start, end in spans) / (
        NODES * SLOTS * (last - first)
    ), first


def times_of(row):
    start = datetime.fromisoformat(row["start"]).timestamp()
    return start, start + float(row["seconds"])


def main():
    chance, ended = random.Random(1), threading.Event()
    lengths = (chance.uniform(SHORTEST, LONGEST) for _ in range(NODES * SLOTS * ROUNDS))
    Path("cmds").write_text("".join(f"sleep {length:.3f}\n" for length in lengths))
    Path("rsh").write_text(REMOTE_SHELL)
    Path("rsh").chmod(0o755)
    os.environ.update(HYDRA_LAUNCHER="rsh", HYDRA_LAUNCHER_EXEC=os.path.abspath("rsh"))
    register(Hosts())
    with contextlib.ExitStack() as stack:
        start_nodes(stack)
        threading.Thread(target=kill_some, args=(chance, ended), daemon=True).start()
        began = time.time()
        summary = run_files("cmds", state="state", launcher="hydra")
        ended.set()
    assert (summary.returncode, summary.done) == (0, NODES * SLOTS * ROUNDS), summary
    assert Path("state/journal.jsonl").read_text().count("lost its agent on") == LOST
    busy, all_started = busy_share()
    print(json.dumps({"busy": busy, "start": all_started - began}))


if __name__ == "__main__":
    main()
