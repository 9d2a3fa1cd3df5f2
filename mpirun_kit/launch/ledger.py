"""What the job's launches and farms are using, in this process and in others, and which of its nodes are dead.

There is one ``ledger``, and any thread may call it. Only ``ask_scheduler`` can take long.
A Pool's ``cpus`` are slots as ``topology.slots`` numbers them. Whoever holds one thread of a core holds the core.

A job's script and all that it starts run on one host, so a process tells the others what it holds by a file in that
host's /tmp. It keeps the file locked, and so a claim ends with its process.
"""

import contextlib
import fcntl
import os
import stat
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from mpirun_kit.cluster.machine import Machine
from mpirun_kit.placement.allocation import Allocation, Host, Pool
from mpirun_kit.process import forks, topology, tree

Pools = Mapping[str, Pool]  # by the host's name
_ASK_EVERY = 2.0  # seconds
_PATIENCE = 2.0  # seconds for which to wait for another process, which may have been suspended
_SUFFIX = ".claim"


class Claim:
    """The file by which other processes know of a holding, until it is released or dropped."""

    _owner = 0

    def __init__(self, path: str, text: str) -> None:
        self._file = open(path, "x")
        self._owner = os.getpid()
        fcntl.flock(forks.private(self._file.fileno()), fcntl.LOCK_EX)
        self._file.write(text)
        self._file.flush()

    def release(self) -> None:
        if self._owner == os.getpid() and not self._file.closed:
            forks.release(self._file.fileno())
            with contextlib.suppress(OSError), self._file:
                os.unlink(self._file.name)

    __del__ = release


@dataclass(eq=False, repr=False)
class Holding:
    """What one launch or farm is using. ``ranks`` and ``memory``, in bytes, are by the host's name.

    ``pools`` is asked whenever somebody looks. Listeners do not hear when its answer changes.
    """

    pools: Callable[[], Pools]
    ranks: Mapping[str, int] = field(default_factory=dict)
    memory: Mapping[str, int] = field(default_factory=dict)
    by_scheduler: bool = False  # the scheduler keeps its own launches off it
    claim: Claim | None = None


class Ledger:
    """The cores, GPUs and memory that launches and farms hold.

    ``changed`` is notified of each change in this process. Hold it to make ``free`` and ``add`` one step.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.changed = threading.Condition()
        self._holdings: list[Holding] = []
        self._listeners: list[Callable[[], None]] = []
        self._dead: set[str] = set()
        self._lost: frozenset[str] = frozenset()
        self._asked: float | None = None
        self._folder: str | None = None  # of the claims, inside ``other_processes``

    @property
    def idle(self) -> bool:
        """Whether nothing is held or marked dead, and nobody listens."""
        return not (self._holdings or self._listeners or self._dead)

    @property
    def holdings(self) -> tuple[Holding, ...]:
        return tuple(self._holdings)

    @property
    def dead(self) -> frozenset[str]:
        return self._lost | self._dead

    def free(
        self, allocation: Allocation, besides: Collection[Holding] = (), others: Collection[Holding] = ()
    ) -> tuple[Host, ...]:
        """The live hosts in order, each cut down to what is not held, which may be nothing.

        Give the hosts at their full size. What ``besides`` holds counts as free. ``others`` are of other processes.
        """
        with self.changed:
            held = [(holding, holding.pools()) for holding in (*self._holdings, *others) if holding not in besides]
            gone = self.dead
        return tuple(_rest(host, held) for host in allocation.hosts if host.name not in gone)

    @contextlib.contextmanager
    def other_processes(self, allocation: Allocation) -> Iterator[list[Holding]]:
        """Give what other processes hold of the allocation, and keep every thread and process from taking more."""
        with self.changed, _locked_folder() as self._folder:
            names = os.listdir(self._folder) if self._folder else []
            theirs = (name for name in names if name.endswith(_SUFFIX) and not name.startswith(f"{os.getpid()}."))
            yield list(filter(None, (_read_claim(f"{self._folder}/{name}", allocation) for name in theirs)))

    def claim(self, allocation: Allocation, pools: Pools, by_scheduler: bool = False) -> Claim | None:
        """Tell other processes that ``pools`` are taken. Call it inside ``other_processes``."""
        rows = [f"{name} {topology.ranges(pool.cpus)} {topology.ranges(pool.gpus)}" for name, pool in pools.items()]
        text = "".join(f"{line}\n" for line in (*_heading(allocation), int(by_scheduler), *rows))
        try:
            return Claim(f"{self._folder}/{os.getpid()}.{tree.new_token()}{_SUFFIX}", text) if self._folder else None
        except OSError:  # a full /tmp is no reason to refuse the work
            return None

    def hold(self, pools: Pools) -> Holding:
        """Take ``pools``, whether or not they are free."""
        return self.add(Holding(lambda: pools))

    def add(self, holding: Holding) -> Holding:
        with self.changed:
            self._holdings.append(holding)
            self._tell()
        return holding

    def release(self, holding: Holding) -> None:
        with self.changed:
            if holding in self._holdings:
                self._holdings.remove(holding)
                if holding.claim is not None:
                    holding.claim.release()
                self._tell()

    def mark_dead(self, name: str, dead: bool = True) -> None:
        """Nothing of this host is free from now on. With ``dead=False`` it has come back."""
        with self.changed:
            if dead != (name in self._dead):
                self._dead ^= {name}
                self._tell()

    def ask_scheduler(self, machine: Machine) -> frozenset[str]:
        """The hosts that the scheduler has taken from the job. It is asked at most every two seconds."""
        if len(machine.job.hosts) < 2:
            return frozenset()
        now = time.monotonic()
        if self._asked is None or now - self._asked >= _ASK_EVERY:
            lost = frozenset(machine.scheduler.lost_hosts(machine.environ))
            with self.changed:
                self._asked = now
                if lost != self._lost:
                    self._lost = lost
                    self._tell()
        return self._lost

    def recheck_hosts(self) -> None:
        """Something has failed, so the scheduler's last answer is not to be used again."""
        self._asked = None

    def listen(self, listener: Callable[[], None]) -> None:
        """Call ``listener`` after each change. The ledger is locked meanwhile, so it must be quick."""
        with self.changed:
            self._listeners.append(listener)

    def ignore(self, listener: Callable[[], None]) -> None:
        with self.changed:
            self._listeners = [each for each in self._listeners if each != listener]

    def _tell(self) -> None:
        self.changed.notify_all()
        for listener in self._listeners:
            listener()


def _rest(host: Host, held: Collection[tuple[Holding, Pools]]) -> Host:
    pools = [pools[host.name] for _, pools in held if host.name in pools]
    taken_cores = {slot % host.core_count for pool in pools for slot in pool.cpus}
    taken_gpus = {gpu for pool in pools for gpu in pool.gpus}
    slots = tuple(slot for slot in range(host.cpus) if slot % host.core_count not in taken_cores)
    gpus = tuple(gpu for gpu in range(host.gpus or 0) if gpu not in taken_gpus)
    ranks = sum(holding.ranks.get(host.name, 0) for holding, _ in held)
    memory = sum(holding.memory.get(host.name, 0) for holding, _ in held)
    return replace(
        host,
        cpus=len(slots),
        cores=host.core_count - len(taken_cores),
        gpus=None if host.gpus is None else len(gpus),
        tasks=max(0, host.tasks - ranks),
        memory=None if host.memory is None else max(0, host.memory - memory),
        pool=Pool(host.cpus, slots, gpus),
    )


def _heading(allocation: Allocation) -> tuple[str, str]:
    """The first lines of a claim: its job and, outside a job, the CPUs that a slot's number is relative to."""
    job = f"{os.uname().nodename} {allocation.scheduler} {allocation.source.partition(',')[0]}"
    return job, topology.ranges(topology.allowed()) if allocation.local else ""


def _read_claim(path: str, allocation: Allocation) -> Holding | None:
    """What a living process holds of this allocation, if the file says that it holds any."""
    text = ""
    with contextlib.suppress(OSError), open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            os.unlink(path)  # its owner was killed
        except BlockingIOError:
            text = file.read()
    if text.count("\n") < 3 or not text.endswith("\n"):
        return None
    job, mask, by_scheduler, *hosts = text.splitlines()
    own_job, own_mask = _heading(allocation)
    if job != own_job or (mask != own_mask and set(topology.numbers(mask)).isdisjoint(topology.numbers(own_mask))):
        return None
    if mask != own_mask:
        [host] = allocation.hosts
        return Holding(lambda: {host.name: Pool(host.cpus, tuple(range(host.cpus)), ())})
    rows = (row.split(" ") for row in hosts)
    pools = {name: Pool(0, tuple(topology.numbers(own)), tuple(topology.numbers(gpus))) for name, own, gpus in rows}
    return Holding(lambda: pools, by_scheduler=by_scheduler == "1")


@contextlib.contextmanager
def _locked_folder() -> Iterator[str | None]:
    """Give the folder of the claims once this process has it alone, or None if it cannot be had or trusted."""
    folder = os.environ.get("MPIRUN_KIT_CLAIMS") or f"/tmp/mpirun_kit-claims-{os.getuid()}"
    is_locked, deadline = False, time.monotonic() + _PATIENCE
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            os.makedirs(folder, 0o700, exist_ok=True)
            descriptor = forks.private(os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
            stack.callback(lambda: os.close(forks.release(descriptor)))
            status = os.fstat(descriptor)
            is_private = status.st_uid == os.geteuid() and not status.st_mode & stat.S_IWOTH
            while is_private and not is_locked and time.monotonic() < deadline:
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    is_locked = True
                except BlockingIOError:
                    time.sleep(0.002)
        yield folder if is_locked else None


ledger = Ledger()
os.register_at_fork(after_in_child=ledger.clear)  # a copy would never hear that anything was released
