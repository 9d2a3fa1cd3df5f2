"""Keeps the launches and farms of one job off each other's cores and GPUs, and off its dead nodes.

There is one ``ledger`` of what they hold, and any thread may call it. Only ``ask_scheduler`` can take long.
A Pool's ``cpus`` are slots as ``topology.slots`` numbers them. Whoever holds one thread of a core holds the core.

A job's script and all that it starts run on one host, so a process tells the others what it holds by a file in that
host's /tmp. It keeps the file locked, and so a claim ends with its process.
"""

import collections
import contextlib
import fcntl
import functools
import os
import stat
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mpirun_kit.cluster.machine import Machine, own_domains
from mpirun_kit.cluster.plugin_api.launcher import Details
from mpirun_kit.errors import MPITooManyRanks
from mpirun_kit.placement.allocation import Allocation, Host, Pool
from mpirun_kit.placement.layout import Group, Layout, lay_out, ranks_that_fit
from mpirun_kit.process import descriptors, topology, tree

_ASK_EVERY = 2.0  # seconds
_PATIENCE = 2.0  # seconds for which to wait for another process, which may have been suspended
_SUFFIX = ".claim"


Pools = Mapping[str, Pool]  # by the host's name


class Claim:
    """The file by which other processes know of a holding, until it is released or dropped."""

    _owner = 0

    def __init__(self, path: str, text: str) -> None:
        self._file = open(path, "x")
        self._owner = os.getpid()
        fcntl.flock(descriptors.private(self._file.fileno()), fcntl.LOCK_EX)
        self._file.write(text)
        self._file.flush()

    def release(self) -> None:
        if self._owner == os.getpid() and not self._file.closed:
            descriptors.release(self._file.fileno())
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
        with self.changed, locked_folder() as self._folder:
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
        """Count nothing of this host as free. With ``dead=False`` it has come back."""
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
        """Drop the scheduler's last answer, since something has failed."""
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
    job = f"{os.uname().nodename} {allocation.scheduler} {allocation.title}"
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


def claims_folder() -> str:
    return os.environ.get("MPIRUN_KIT_CLAIMS") or f"/tmp/mpirun_kit-claims-{os.getuid()}"


@contextlib.contextmanager
def locked_folder() -> Iterator[str | None]:
    """Give the folder of the claims once this process has it alone, or None if it cannot be had or trusted."""
    folder = claims_folder()
    is_locked, deadline = False, time.monotonic() + _PATIENCE
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            os.makedirs(folder, 0o700, exist_ok=True)
            descriptor = descriptors.private(os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
            stack.callback(lambda: os.close(descriptors.release(descriptor)))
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


@dataclass(eq=False, repr=False)
class Reservation(Holding):
    """What one launch holds, and where it is to run."""

    moved: Layout | None = None  # where the kit has put it, unknown to the scheduler. None if the usual plan stands
    crowded: bool = False  # it may meet other work on its cores
    unpinned: bool = False  # it must not keep to those cores, since others may be idle


def reserve(usual: Details, alone: bool, batch: bool, may_wait: bool) -> Reservation | None:
    """Hold a place for a launch, or return None if it is to wait for one.

    ``alone`` says that the script can start nothing else until it has ended. A ``batch`` makes do with fewer ranks.
    """
    layout = usual.layout
    assert layout is not None
    with ledger.other_processes(layout.allocation) as holdings:
        others = [each for each in holdings if not (each.by_scheduler and usual.waits_for_room)]
        is_at_risk = others and (not usual.names_hosts or _meets(others, _taken(usual, layout)))
        if is_at_risk and usual.movable and (beside := _place(usual, batch, others=others)):
            place = _reservation(beside)
        elif own := _within_this_process(usual, layout, alone, batch, may_wait):
            place = own
            meets_others = bool(others) and _meets(others, _taken(usual, place.moved or layout))
            place.unpinned = usual.movable and (place.unpinned or meets_others)
        else:
            return None
        if not place.unpinned:
            by_scheduler = usual.waits_for_room and not place.moved
            place.claim = ledger.claim(layout.allocation, _taken(usual, place.moved or layout), by_scheduler)
        ledger.add(place)
        return place


def _within_this_process(
    usual: Details, layout: Layout, alone: bool, batch: bool, may_wait: bool
) -> Reservation | None:
    """Find a place beside this script's own launches and farms.

    A scheduler makes its own launcher wait for room, but knows nothing of the launches that the kit has moved.
    Behind those, the kit must do the waiting.
    """
    if alone and ledger.idle:
        return _reservation(layout)
    free = {host.name: host.cpus for host in ledger.free(layout.allocation)}
    crowded = any(free.get(host.name) != host.cpus for host, _ in layout.hosts)
    fills_its_nodes = all(used >= layout.allocation.hosts[node].core_count for node, (_, used) in layout.load.items())
    may_get_busy_nodes = not usual.names_hosts and bool(ledger.holdings)  # from a scheduler that takes them for free
    if not usual.movable or (fills_its_nodes and not crowded and not may_get_busy_nodes):
        return _reservation(layout, crowded)
    if beside := _place(usual, batch):
        return _reservation(beside)
    if usual.waits_for_room and may_wait and any(isinstance(h, Reservation) and h.moved for h in ledger.holdings):
        farms = [holding for holding in ledger.holdings if not isinstance(holding, Reservation)]  # which may never end
        among_farms = _place(usual, batch, besides=farms)
        return _reservation(among_farms, crowded=True) if among_farms else None
    return _reservation(layout, crowded, unpinned=crowded and not usual.waits_for_room)


def _reservation(layout: Layout, crowded: bool = False, unpinned: bool = False) -> Reservation:
    """Hold a layout's place, which is all of each node where the launcher chooses the cores."""
    memory: collections.Counter[str] = collections.Counter()
    for group in layout.groups:
        for span in group.spans if group.memory else ():
            memory[layout.allocation.hosts[span.node].name] += span.ranks * group.memory
    return Reservation(
        pools=lambda: {host.name: host.pool or _all_of(host) for host, _ in layout.hosts},
        ranks={host.name: count for host, count in layout.hosts},
        memory=memory,
        moved=layout if layout.reserved else None,
        crowded=crowded,
        unpinned=unpinned,
    )


def _all_of(host: Host) -> Pool:
    return Pool(host.cpus, tuple(range(host.cpus)), tuple(range(host.gpus or 0)))


def _taken(usual: Details, layout: Layout) -> Pools:
    """The cores that the ranks are pinned to, and their GPUs. Where the scheduler chooses, they may be any."""
    taken = {}
    for node, runs in layout.shapes.items():
        host = layout.allocation.hosts[node]
        if host.pool is not None or usual.waits_for_room or not usual.movable:
            _, cores, gpus = host.pool or _all_of(host)
        else:
            cores = _first_cores(tuple(runs), host.core_count)
            gpus = tuple(range(sum(count * each for count, _, each in runs)))
        taken[host.name] = Pool(host.cpus, () if usual.binding == "none" else cores, gpus)
    return taken


def _meets(others: Collection[Holding], ours: Pools) -> bool:
    pairs = ((ours[name], pool) for holding in others for name, pool in holding.pools().items() if name in ours)
    return any(set(one.cpus) & set(other.cpus) or set(one.gpus) & set(other.gpus) for one, other in pairs)


def _place(
    usual: Details, batch: bool, besides: Collection[Holding] = (), others: Collection[Holding] = ()
) -> Layout | None:
    """The launch on free hosts, each with a Pool of just what its ranks take. None if they do not fit."""
    layout, pinned = usual.layout, usual.binding != "none"
    assert layout is not None
    free = ledger.free(layout.allocation, besides, others)
    if any(group.per_node for group in layout.groups):  # which people ask for to have a node's memory
        unused = tuple(host for host in free if host.pool and host.cpus == host.pool.slots)
        if found := _place_on(unused, layout, usual.isolate, pinned, batch):
            return found
    return _place_on(tuple(host for host in free if host.cpus), layout, usual.isolate, pinned, batch)


def _place_on(hosts: tuple[Host, ...], usual: Layout, isolate: str, pinned: bool, batch: bool) -> Layout | None:
    groups = [_as_many_as_fit(usual.groups[0], hosts)] if batch else usual.groups
    if not hosts or not groups[0].ranks:
        return None
    try:
        layout = lay_out(groups, replace(usual.allocation, hosts=hosts, overdraft=0), isolate)
    except MPITooManyRanks:
        return None
    if layout.oversubscribed or (usual.on_cores and not layout.on_cores):
        return None
    whole = {host.name: host for host in usual.allocation.hosts}
    narrowed = tuple(_narrowed(host, whole[host.name], layout, node, pinned) for node, host in enumerate(hosts))
    return replace(layout, allocation=replace(layout.allocation, hosts=narrowed))


def _as_many_as_fit(group: Group, hosts: Sequence[Host]) -> Group:
    each = [ranks_that_fit(replace(h, cpus=h.core_count), group.cpus, group.gpus, group.memory) for h in hosts]
    room = sum(group.per_node for fit in each if fit >= group.per_node) if group.per_node else sum(each)
    return replace(group, ranks=min(group.ranks, room))


def _narrowed(free: Host, whole: Host, layout: Layout, node: int, pinned: bool) -> Host:
    assert free.pool is not None
    if node not in layout.load:
        return replace(free, tasks=0)
    sizes = [size for count, size, _ in layout.shapes[node] for _ in range(count)]
    cores = _best_cores([slot for slot in free.pool.cpus if slot < whole.core_count], sizes, whole.core_count)
    slots = tuple(slot for slot in free.pool.cpus if slot % whole.core_count in cores)
    count = sum(span.ranks * group.gpus for group in layout.groups for span in group.spans if span.node == node)
    gpus = tuple(range(count)) if free.gpus is None else free.pool.gpus[:count]
    pool = Pool(whole.cpus if pinned else 0, slots, gpus)
    return replace(free, cpus=len(slots), cores=len(cores), gpus=count, tasks=0, pool=pool)


@functools.lru_cache(maxsize=16)
def _first_cores(runs: tuple[tuple[int, int, int], ...], core_count: int) -> tuple[int, ...]:
    """The cores that such ranks take of a node that is free. Those with GPUs go wherever their GPUs are."""
    every = list(range(core_count))
    if any(gpus for _, _, gpus in runs) and len(own_domains()) > 1:
        return tuple(every)
    return tuple(sorted(_best_cores(every, [size for count, size, _ in runs for _ in range(count)], core_count)))


def _best_cores(free: list[int], sizes: list[int], core_count: int) -> set[int]:
    """Choose free cores for ranks of these sizes, within NUMA domains where the node is like this one."""
    every = topology.cores(own_domains())
    if len(every) != core_count or sum(sizes) >= len(free):
        return set(free[: sum(sizes)])
    number = {every[index][0]: index for index in free}
    return {number[core] for core in topology.choose_cores(sizes, own_domains(), number)}
