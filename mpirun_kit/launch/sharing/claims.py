"""The cores and GPUs that this user's other processes have taken in the same job, or on the same machine.

A job's script and all that it starts run on one host, so each claim is a file in that host's /tmp. Its owner keeps it
locked, and so a claim ends with its process.
"""

import contextlib
import fcntl
import os
import stat
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mpirun_kit.placement.allocation import Allocation, Pool
from mpirun_kit.process import forks, topology, tree

_SUFFIX = ".claim"
_PATIENCE = 2.0  # seconds for which to wait for another process, which may have been suspended


class Claim(NamedTuple):
    """What another process has. ``by_scheduler`` says that the scheduler keeps its own launches off it."""

    pools: Mapping[str, Pool]
    by_scheduler: bool


class OwnClaim:
    """A claim that this process has made, and must release."""

    def __init__(self, path: str, text: str) -> None:
        self._path = path
        self._file = open(path, "x")
        forks.private(self._file.fileno())
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._file.write(text)
        self._file.flush()

    def release(self) -> None:
        if not self._file.closed:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
            forks.release(self._file.fileno())
            self._file.close()

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError, OSError):  # it may never have been made
            if self._path.rpartition("/")[2].startswith(_own_prefix()):
                self.release()


class Claims:
    """Those of one allocation. No other process reads or makes one while this is in use."""

    def __init__(self, folder: str | None, allocation: Allocation) -> None:
        self._folder = folder
        self._allocation = allocation
        self._job = f"{os.uname().nodename} {allocation.scheduler} {allocation.source.partition(',')[0]}"
        self._mask = (
            topology.ranges(topology.allowed()) if allocation.local else ""
        )  # which a slot's number is relative to

    def of_others(self) -> list[Claim]:
        if self._folder is None:
            return []
        names = [name for name in os.listdir(self._folder) if name.endswith(_SUFFIX)]
        texts = (_read_if_held(f"{self._folder}/{name}") for name in names if not name.startswith(_own_prefix()))
        return [claim for text in texts if text and (claim := self._parsed(text))]

    def _parsed(self, text: str) -> Claim | None:
        job, mask, by_scheduler, *hosts = text.splitlines()
        if job != self._job:
            return None
        if mask != self._mask:
            if set(topology.numbers(mask)).isdisjoint(topology.numbers(self._mask)):
                return None
            [host] = self._allocation.hosts
            return Claim({host.name: Pool(host.cpus, tuple(range(host.cpus)), ())}, False)
        rows = (row.split(" ") for row in hosts)
        pools = {name: Pool(0, tuple(topology.numbers(own)), tuple(topology.numbers(gpus))) for name, own, gpus in rows}
        return Claim(pools, by_scheduler == "1")

    def make(self, pools: Mapping[str, Pool], by_scheduler: bool = False) -> OwnClaim | None:
        rows = [f"{name} {topology.ranges(pool.cpus)} {topology.ranges(pool.gpus)}" for name, pool in pools.items()]
        text = "".join(f"{line}\n" for line in (self._job, self._mask, int(by_scheduler), *rows))
        name = f"{_own_prefix()}{tree.new_token()}{_SUFFIX}"
        try:
            return OwnClaim(f"{self._folder}/{name}", text) if self._folder else None
        except OSError:  # a full /tmp is no reason to refuse the work
            return None


def _own_prefix() -> str:
    return f"{os.getpid()}."


def _read_if_held(path: str) -> str:
    with contextlib.suppress(OSError), open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            text = file.read()
            return text if text.count("\n") >= 3 and text.endswith("\n") else ""
        os.unlink(path)  # its owner was killed
    return ""


def _lock(descriptor: int) -> bool:
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.002)
    return False


@contextlib.contextmanager
def claims_in(allocation: Allocation) -> Iterator[Claims]:
    folder = os.environ.get("MPIRUN_KIT_CLAIMS") or f"/tmp/mpirun_kit-claims-{os.getuid()}"
    with contextlib.ExitStack() as stack:
        try:
            os.makedirs(folder, 0o700, exist_ok=True)
            descriptor = forks.private(os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
            stack.callback(lambda: os.close(forks.release(descriptor)))
            status = os.fstat(descriptor)
            is_usable = status.st_uid == os.geteuid() and not status.st_mode & stat.S_IWOTH and _lock(descriptor)
        except OSError:
            is_usable = False
        yield Claims(folder if is_usable else None, allocation)
