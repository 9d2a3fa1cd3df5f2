"""Reads the processes of this machine from /proc."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_STATES = {"R": "running", "S": "sleeping", "D": "disk-sleep", "T": "stopped", "t": "tracing-stop", "Z": "zombie"}
Identity = tuple[int, int, bytes]


class Process(NamedTuple):
    """A process as it was at one moment."""

    pid: int
    name: bytes
    state: str
    parent: int
    group: int
    own_ticks: int
    reaped_ticks: int  # of the children that it has waited for
    birth: int  # tells it from a later process with the same id

    @property
    def identity(self) -> Identity:
        """A key under which to remember its words or variables. The name changes on exec, and those with it."""
        return self.pid, self.birth, self.name

    @property
    def is_alive(self) -> bool:
        """Whether it still is, now."""
        now = find(self.pid)
        return now is not None and now.birth == self.birth and now.state != "zombie"

    def send(self, number: int) -> None:
        """Signal it, unless it has ended or is another user's."""
        if self.is_alive:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, number)

    def handles(self, number: int) -> bool:
        """Whether it has a handler for a signal, or blocks it to take it later."""
        return number in signals(self.pid, "SigCgt") | signals(self.pid, "SigBlk")


def read(pid: int, name: str) -> bytes:
    """One of a process's files. Nothing, if it has ended or is another user's."""
    try:
        file = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)  # open() would add three system calls to these four
        try:
            return b"".join(iter(lambda: os.read(file, 16384), b""))
        finally:
            os.close(file)
    except OSError:
        return b""


def find(pid: int) -> Process | None:
    head, _, rest = read(pid, "stat").rpartition(b") ")
    if not rest:
        return None
    fields = rest.split(None, 20)
    return Process(
        pid=pid,
        name=head.partition(b" (")[2],
        state=_STATES.get(fields[0].decode(), "idle"),
        parent=int(fields[1]),
        group=int(fields[2]),
        own_ticks=int(fields[11]) + int(fields[12]),
        reaped_ticks=int(fields[13]) + int(fields[14]),
        birth=int(fields[19]),
    )


def machine() -> str:
    """A name for this machine, which is equal for two processes only if each can see the other's id."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return os.uname().nodename


def birth(pid: int) -> str | None:
    """Tells a living process from a later one with the same id. Empty if it is hidden, and None if it has ended."""
    if (process := find(pid)) is not None:
        return None if process.state == "zombie" else str(process.birth)
    with contextlib.suppress(ProcessLookupError):
        with contextlib.suppress(PermissionError):  # /proc may hide other users' processes
            os.kill(pid, 0)
        return ""
    return None


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def processes() -> Iterator[Process]:
    return filter(None, map(find, pids()))


class Ancestry:
    """Which of some processes descend from which."""

    def __init__(self, among: Iterable[Process]) -> None:
        self._children: dict[int, list[int]] = {}
        for process in among:
            self._children.setdefault(process.parent, []).append(process.pid)

    def family(self, roots: Iterable[int]) -> list[int]:
        """The roots and then their descendants, each once."""
        found = list(dict.fromkeys(roots))
        known = set(found)
        for pid in found:  # grows as it is walked
            fresh = [child for child in self._children.get(pid, ()) if child not in known]
            known.update(fresh)
            found += fresh
        return found


def living() -> dict[int, Process]:
    return {process.pid: process for process in processes() if process.state != "zombie"}


def words(pid: int) -> list[str]:
    return os.fsdecode(read(pid, "cmdline")).removesuffix("\0").split("\0")


def environ(pid: int) -> dict[str, str]:
    """The variables that it began with."""
    entries = (entry.partition("=") for entry in os.fsdecode(read(pid, "environ")).split("\0") if entry)
    return {name: value for name, _, value in entries}


def variable(pid: int, name: str) -> str:
    """One of those, more quickly."""
    rest = (b"\0" + read(pid, "environ")).partition(b"\0%b=" % name.encode())[2]
    return os.fsdecode(rest.partition(b"\0")[0])


def memory(pid: int, name: str, field: bytes) -> int:
    """An amount of memory in bytes, from one of a process's files."""
    words = read(pid, name).partition(b"\n%b:" % field)[2].split(None, 1)
    return int(words[0]) * 1024 if words else 0


def signals(pid: int, field: str) -> set[int]:
    """One of the sets of signals in its status, such as SigCgt."""
    words = read(pid, "status").partition(b"\n%b:" % field.encode())[2].split(None, 1)
    mask = int(words[0], 16) if words else 0
    return {bit + 1 for bit in range(mask.bit_length()) if mask >> bit & 1}


def memory_of_all(pids: Iterable[int]) -> int:
    """What these processes hold now. A page that they share, as after a fork, counts once."""
    return sum(memory(pid, "smaps_rollup", b"Pss") or memory(pid, "status", b"VmRSS") for pid in pids)


def descriptor(pid: int, number: int) -> str:
    """What a process has open under that number, if anything."""
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/fd/{number}")
    return ""


def threads(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def being_written() -> Callable[[Iterable[str]], list[str]]:
    """A function that says which of some files and folders a process of this user has open for writing now."""
    opened = set()
    for pid in pids():
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(f"/proc/{pid}/fd")):
                with contextlib.suppress(OSError):
                    if entry.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:  # the link's mode is the file's access
                        path = os.readlink(entry.path)
                        while path.startswith(os.sep) and path not in opened:
                            opened.add(path)
                            path = os.path.dirname(path)

    def among(paths: Iterable[str]) -> list[str]:
        return [
            path for path in paths if os.path.realpath(path) in opened and (os.path.isfile(path) or os.path.isdir(path))
        ]

    return among
