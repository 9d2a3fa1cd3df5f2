"""Runs in front of a rank where the launcher cannot do something itself, then becomes the rank.

It pins the rank to its CPUs, shows it its GPUs and, on each node's first rank, starts the watch's reporter.
It runs as ``python -I -S rank_start.py KEY=VALUE... -- PROGRAM ARG...``, to touch few files.

``blocks`` lists runs of nodes that hold a group's ranks alike, with ``/`` between them. Each gives its first rank and
first node, the ranks on a node, whether they are that node's first, the node's CPUs and how many are used, and the
CPU and GPU slots: the first of a range, or a list with ``+`` after each.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from mpirun_kit.process import cpus


def _environment() -> dict[str, str]:
    """The environment as it came: Python's start-up may have added LC_CTYPE."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
    except OSError:
        return dict(os.environ)
    return {key: value for key, _, value in entries if key}


def _prepare(settings: dict[str, str], env: dict[str, str]) -> None:
    rank = int(env[settings["rank"]])
    block = max(
        (b.split(",") for b in settings["blocks"].split("/") if int(b.partition(",")[0]) <= rank),
        key=lambda b: int(b[0]),
    )
    first, node, per_node, leads, capacity, used = map(int, block[:6])
    nodes_before, local = divmod(rank - first, per_node)

    def share(pool: str, each: int) -> list[int]:
        if "+" in pool:
            return [int(slot) for slot in pool.split("+")[local * each : (local + 1) * each]]
        return list(range(int(pool) + local * each, int(pool) + (local + 1) * each))

    if "cpus" in settings:
        if len(cpus.allowed()) >= capacity and (table := cpus.slots(used)):
            os.sched_setaffinity(0, [cpu for slot in share(block[6], int(settings["cpus"])) for cpu in table[slot]])
        elif rank == 0:
            sys.stderr.write(f"mpirun_kit: {capacity} CPUs are counted, but fewer can be used. Ranks run unpinned.\n")
    if "gpus" in settings:
        variable = settings["gpu_variable"]
        env[variable] = cpus.devices(share(block[7], int(settings["gpus"])), variable, env)
    if "watch" in settings:
        token = f"{settings['watch']}@{node + nodes_before}"
        if leads and local == 0:
            import subprocess

            command = [sys.executable, "-c", settings["reporter"], settings["folder"], str(node + nodes_before), token]
            null = subprocess.DEVNULL
            subprocess.run(command, stdin=null, stdout=null, stderr=null, env=env, check=False)
        env["MPIRUN_KIT_RUN"] = f"{env.get('MPIRUN_KIT_RUN', '')} {token}"


def main() -> None:
    import _signal  # type: ignore[import-not-found]

    env, end = _environment(), sys.argv.index("--")
    _prepare(dict(word.split("=", 1) for word in sys.argv[1:end]), env)
    argv = sys.argv[end + 1 :]
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores these, and exec would keep it so
        _signal.signal(number, _signal.SIG_DFL)
    try:
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        sys.stderr.write(f"mpirun_kit: {argv[0]}: {error.strerror}\n")
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


if __name__ == "__main__":
    sys.path.append(os.path.dirname(__file__))
    cpus = __import__("cpus")
    main()
