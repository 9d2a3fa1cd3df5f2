"""Runs in front of a rank where the launcher cannot do something itself, then becomes the rank.

It runs as ``python -I -S rank_start.py KEY=VALUE... -- PROGRAM ARG...``, to touch few files. The keys:

rank          the variable that holds the rank's number
blocks        runs of nodes that hold this group's ranks alike, with ``/`` between them; see ``Block``
cpus          pin the rank, which has this many. ``if_pinned`` names variables to drop where that cannot be done
gpu_tiles     show the rank its GPUs in ``gpu_variable``, where a GPU is this many devices. Its CPUs are near them
home          a host on which ``gpu_variable`` is ``home_gpus``, though the launcher was not to pass it on
stdin         rank 0 reads the file that this variable names
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from mpirun_kit.process import devices, topology


class Block:
    """Nodes that are alike, as fields with commas between them."""

    def __init__(self, text: str) -> None:
        *counts, sizes, cpu_slots, gpu_slots = text.split(",")
        self.first_rank, self.per_node, self.ranks_before, self.capacity = map(int, counts)
        runs = [map(int, run.split("x")) for run in sizes.split("+")]
        ranks = [(cpus, gpus) for count, cpus, gpus in runs for _ in range(count)]  # all those of the node
        self.sizes = [cpus for cpus, _ in ranks]
        self.cpu_slots = [int(slot) for slot in cpu_slots.split("+") if slot]  # none if the node is not shared
        slots = iter(gpu_slots.split("+"))
        self.gpu_slots = [[int(next(slots)) for _ in range(gpus)] for _, gpus in ranks]


def _environment() -> dict[str, str]:
    """The environment as it came: Python's start-up may have added LC_CTYPE."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
    except OSError:
        return dict(os.environ)
    return {key: value for key, _, value in entries if key}


def _pin(block: Block, local: int, gpu_nodes: list[int | None]) -> bool:
    usable = topology.allowed()
    if len(usable) < block.capacity or not hasattr(os, "sched_setaffinity"):
        return False
    machine = topology.domains(usable)
    if block.cpu_slots:
        table = topology.slots(block.capacity, machine) or []
        machine = topology.domains(cpu for slot in block.cpu_slots for cpu in table[slot])
    nearest = [topology.domain_at(node, machine) for node in gpu_nodes]
    wishes = [nearest[own[0]] if own and own[0] < len(nearest) else None for own in block.gpu_slots]
    if masks := topology.share_out(block.sizes, machine, wishes):
        os.sched_setaffinity(0, masks[block.ranks_before + local])
    return bool(masks)


def _prepare(settings: dict[str, str], env: dict[str, str]) -> None:
    rank = int(env[settings["rank"]])
    block = Block([text for text in settings["blocks"].split("/") if int(text.partition(",")[0]) <= rank][-1])
    local = (rank - block.first_rank) % block.per_node
    variable = settings.get("gpu_variable", "")
    if settings.get("home") == os.uname().nodename:
        env.setdefault(variable, settings["home_gpus"])
    hands_out_gpus = "gpu_tiles" in settings
    gpu_nodes = devices.numa_nodes(variable, env, int(settings["gpu_tiles"])) if hands_out_gpus else []
    if "cpus" in settings and not _pin(block, local, gpu_nodes):
        for name in settings.get("if_pinned", "").split(","):
            env.pop(name, None)
        if rank == 0:
            message = f"{block.capacity} CPUs are counted, but fewer can be used. Ranks run unpinned."
            sys.stderr.write(f"mpirun-kit: {message}\n")
    if hands_out_gpus and (own := block.gpu_slots[block.ranks_before + local]):
        try:
            env[variable] = devices.select(own, variable, env)
        except LookupError as error:
            sys.stderr.write(f"mpirun-kit: rank {rank} cannot start: {error}\n")
            sys.exit(126)
    if "stdin" in settings and (path := env.pop(settings["stdin"], None)) and rank == 0:
        os.dup2(os.open(path, os.O_RDONLY), 0)


def _hand_over_stdin(settings: dict[str, str], env: dict[str, str]) -> None:
    """In front of the launcher: keep standard input from it, and tell rank 0 where to find that.

    A rank on this host reopens our descriptor. For one elsewhere the input is copied to the file ``spool``.
    """
    if "spool" in settings:
        path = settings["spool"]
        with open(path, "wb") as file:
            while data := os.read(0, 1 << 20):
                file.write(data)
    else:
        os.set_inheritable(kept := os.dup(0), True)
        path = f"/proc/{os.getpid()}/fd/{kept}"
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    env[settings["stdin"]] = path


def main() -> None:
    import _signal  # type: ignore[import-not-found]

    env = _environment()
    end = sys.argv.index("--")
    settings = dict(word.split("=", 1) for word in sys.argv[1:end])
    (_prepare if "rank" in settings else _hand_over_stdin)(settings, env)
    argv = sys.argv[end + 1 :]
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores these, and exec would keep it so
        _signal.signal(number, _signal.SIG_DFL)
    try:
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        sys.stderr.write(f"mpirun-kit: {argv[0]}: {error.strerror}\n")
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


if __name__ == "__main__":
    sys.path.append(os.path.dirname(__file__))
    topology = __import__("topology")
    devices = __import__("devices")
    main()
