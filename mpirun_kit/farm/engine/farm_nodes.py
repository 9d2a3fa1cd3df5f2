"""What a farm works on: its nodes and slots, the folders that it observes, and its entries in the job's ledger.

A farm of the whole job holds only its busy slots, and gives way to launches. One with fewer ``slots=`` holds those for
as long as it is open. The engine's thread never calls the ledger, whose lock can be held for long.
"""

import collections
import os
import pickle
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import mpirun_kit
from mpirun_kit.cluster import machine
from mpirun_kit.cluster.machine import Machine, this_machine
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.errors import InvalidValue, MPIDisabled, MPITooManyRanks, term, warn
from mpirun_kit.expr.commands import Target
from mpirun_kit.farm.core.nodes import Member
from mpirun_kit.farm.engine import under_launcher
from mpirun_kit.farm.engine.under_launcher import World
from mpirun_kit.farm.observing.stamps import Places, holds
from mpirun_kit.farm.tasks.tasks import InUse, NodeSize
from mpirun_kit.farm.wire.auth import SECRET
from mpirun_kit.farm.wire.messages import Observing, Settings, Withheld
from mpirun_kit.launch.bad_nodes import avoided
from mpirun_kit.launch.sharing import Claim, Holding, claims_folder, ledger
from mpirun_kit.observer import library
from mpirun_kit.placement.allocation import LOCAL, Allocation, Host, Pool, host_list, short_name
from mpirun_kit.process import descriptors, devices, signals, topology, tree
from mpirun_kit.process.variables import is_listed
from mpirun_kit.units import brief, counted, seconds, whole

MAX_LOCAL_SLOTS = 4096
Hosts = str | Iterable[str]
NodeVariables = Callable[[int], Mapping[str, str]]

# These differ between nodes and change with the system's patches, and no result should.
_SYSTEM = """/bin /etc /lib /lib32 /lib64 /opt/cray /proc /run /sbin /sys /usr /var/cache /var/lib /var/log /var/opt
    /var/run /var/spool ~/.cache ~/.nv"""


@dataclass(frozen=True, slots=True)
class FarmNodes:
    """The nodes and slots of one farm.

    ``pools`` holds the farm's share of each of the allocation's hosts. ``partial``: it leaves some CPUs out.

    ``is_launched``: a launcher is to start the agents. Where one has started this script, ``ranks`` has each node's.

    ``pinned`` is false where another process has pinned its work to some of them.

    ``environ`` holds the variables that every agent starts with. A task carries the script's later changes to them.
    """

    machine: Machine
    allocation: Allocation
    pools: tuple[Pool, ...]
    is_launched: bool = False
    partial: bool = False
    pinned: bool = True
    claim: Claim | None = None
    ranks: tuple[int, ...] = ()
    environ: Mapping[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)

    @property
    def slots(self) -> int:
        return sum(len(pool.cpus) for pool in self.pools)

    @property
    def divides_nodes(self) -> bool:
        """Whether each slot stands for CPUs of its own, so that other work can be kept off them."""
        shares = zip(self.allocation.hosts, self.pools, strict=True)
        return not self.ranks and all(pool.slots <= host.cpus for host, pool in shares)

    @property
    def sizes(self) -> list[tuple[int, int, int | None]]:
        """The CPUs, GPUs and memory of each kind of node."""
        return list({(size.cpus, size.gpus, size.memory) for size in map(self.size_of, range(len(self.pools)))})

    @property
    def ending_signals(self) -> list[signal.Signals]:
        return [*signals.ENDING, *map(signal.Signals, self.machine.scheduler.ending_signals)]

    def size_of(self, node: int) -> NodeSize:
        host, pool, limit = self.allocation.hosts[node], self.pools[node], self.machine.site.launches_per_node
        launches = limit and max(1, limit - self.is_launched)  # the agents are one
        cores = sum(slot < host.core_count for slot in pool.cpus) if len(pool.cpus) <= host.cpus else None
        return NodeSize(len(pool.cpus), len(pool.gpus), cores, host.memory, host.tasks, launches)

    def members(
        self, samplers: bytes = b"", node_variables: NodeVariables | None = None, grace: float | str | None = None
    ) -> list[Member]:
        """Each node's settings. With ``node_variables``, commands get those, and inherit their agent's streams."""
        common = self._settings(samplers or pickle.dumps([]))
        common = common._replace(grace=None if grace is None else seconds(grace, "grace"))
        members = []
        for node, (host, pool) in enumerate(zip(self.allocation.hosts, self.pools, strict=True)):
            settings = common._replace(slots=pool.cpus, divisions=pool.slots, gpus=pool.gpus)
            if node_variables is not None:
                settings = settings._replace(env=(*common.env, *node_variables(node).items()), inherit_streams=True)
            members.append(Member(host.name, self.size_of(node), settings))
        return members

    def _settings(self, samplers: bytes) -> Settings:
        environ, site = self.machine.environ, self.machine.site
        launchers = registry().launchers()
        schedulers = registry().schedulers()
        of_launchers = tuple(name for each in launchers for name in (*each.own_variables, each.rank_variable) if name)
        if self.is_launched:
            of_launchers += self.machine.choose().launcher.replaced_variables
        of_jobs = tuple(prefix for each in schedulers for prefix in each.job_variables)
        kept = [each.kept_variables for each in launchers] + [each.kept_variables for each in schedulers]
        # The MPI settings of a caller that is not itself a rank are the user's own, so tasks get them back.
        own = {k: v for k, v in environ.items() if is_listed(k, of_launchers) and not is_listed(k, of_jobs)}
        from_site = site.variables(environ, pinned=False)
        unbound = dict(pair for each in launchers for pair in each.task_variables)
        return Settings(
            token=tree.new_token(),
            slots=(),
            divisions=0,
            pinnable=self.pinned and not self.ranks,
            gpus=(),
            gpu_variable=site.gpu_variable,
            env=tuple({**unbound, **({} if self.ranks else own), **from_site, machine.TASK: "1"}.items()),
            pinned_env=tuple(site.variables(environ, pinned=True).items() - from_site.items()),
            hidden_variables=(*of_launchers, *of_jobs, machine.DEPTH, machine.RANKS, SECRET, "TOTAL_TASKS"),
            kept_variables=sum(kept, ()),
            stack=site.stack_bytes,
            inherit_streams=False,
            samplers=samplers,
            in_job=not self.machine.job.local,
            silence=seconds(environ.get("MPIRUN_KIT_SILENCE") or 30, "MPIRUN_KIT_SILENCE"),
            cpus_variable=self.machine.scheduler.cpus_variable,
        )


def _pool(slots: int) -> Pool:
    return Pool(slots, tuple(range(slots)), ())


def find_nodes(
    slots: int | None, launcher: str | None, site: str | os.PathLike[str] | None, exclude: Hosts = ()
) -> FarmNodes:
    """Choose a farm's nodes. Under a launcher, every rank but the first serves from here on, and never returns."""
    world = under_launcher.join()
    count = None if slots is None else whole(slots, "The number of slots")
    machine = Machine.find(Target(launcher, os.fspath(site) if site else None), dict(os.environ))
    if world is not None:
        size = sum(host.cpus for host in machine.job.hosts)
        if len(world.names) == 1 < size and not machine.job.local and count is None:
            warn(
                f"The farm has one slot, since a launcher started it as one rank, but {machine.job.source} has "
                f"{size:,} CPUs. Start it without the launcher to use them all."
            )
        return _of_ranks(machine, world, _usable_ranks(machine, world, count, launcher, exclude))
    named = launcher or os.environ.get("MPIRUN_KIT_LAUNCHER")
    allocation = machine.allocation(machine.choose().launcher.scheduler if named else "")
    if allocation.imagined and named and machine.choose().launcher.scheduler:
        raise MPIDisabled(
            f"The launcher {named} needs a {allocation.scheduler} job to start a farm in, and this is not one. "
            "Submit the command as a job, or name no launcher to use this machine."
        )
    allocation = machine.job if allocation.imagined else allocation
    if machine.site.gpu_nodes and devices.count(os.environ) and not allocation.local:
        allocation = machine.allocation(gpus=True)
    allocation = _without_bad_nodes(allocation, _marks(machine, allocation, exclude), count)
    partial = count is not None and count < sum(host.cpus for host in allocation.hosts)
    with ledger.other_processes(allocation) as others:
        shares = _beside_other_work(count, allocation, others) if count and partial else None
        pinned = shares is not None or not any(pool.cpus for each in others for pool in each.pools().values())
        shares = shares or dict(zip(allocation.hosts, map(_pool, _spread(count, allocation)), strict=False))
        claim = ledger.claim(allocation, {host.name: pool for host, pool in shares.items()}) if pinned else None
    hosts = tuple(shares)
    first_share = len(next(iter(shares.values())).cpus)
    here = allocation.this_host()
    is_in_small_step = not allocation.local and len(topology.allowed()) < min(first_share, os.cpu_count() or 1)
    alone = len(hosts) == 1 and hosts[0] is here and not named and not (is_in_small_step and machine.job.interactive)
    if allocation.assumed:
        warn(allocation.assumed)
    if not alone and (absent := (choice := machine.choose()).absent):
        raise MPIDisabled(f"The farm cannot start its agents with {choice.launcher.name}: {absent}. Load its module.")
    guess = devices.count(os.environ) if here else 0
    gpus = {host: guess if host.gpus is None else host.gpus for host in hosts}
    pools = tuple(pool._replace(gpus=tuple(range(gpus[host]))) for host, pool in shares.items())
    return FarmNodes(machine, replace(allocation, hosts=hosts), pools, not alone, partial, pinned, claim)


def _marks(machine: Machine, allocation: Allocation, exclude: Hosts) -> dict[str, avoided.Mark]:
    """The nodes to avoid: those that the user leaves out, and those on the job's list."""
    launcher = machine.choose().launcher if machine.site.launchers and not allocation.local else None
    left_out = avoided.excluded(machine, launcher, host_list(exclude, term("exclude")))
    return dict.fromkeys(ledger.dead, avoided.Mark("lost", "")) | avoided.marks_of(allocation, left_out)


def _without_bad_nodes(allocation: Allocation, marks: Mapping[str, avoided.Mark], count: int | None) -> Allocation:
    rest = avoided.for_a_farm(allocation, marks, count or 1)
    gone = {host.name for host in allocation.hosts} - {host.name for host in rest.hosts}
    if lost := ",".join(sorted(name for name in gone if marks[name] != avoided.EXCLUDED)):
        warn(f"The farm runs on {counted(len(rest.hosts), 'node')}, since the job has lost {brief(lost)}.")
    return rest


def _beside_other_work(count: int, allocation: Allocation, others: list[Holding]) -> dict[Host, Pool] | None:
    """So many slots of those that are free, on whole cores if there are enough. None if there is no other work."""
    if not (others or ledger.holdings):
        return None
    free = tuple(host for host in ledger.free(allocation, others=others) if host.cpus)
    if sum(host.cpus for host in free) < count:
        if not others:
            warn(
                f"Too little of the job is free for a farm of {counted(count, 'slot')} beside the other launches and "
                "farms of this script, so it shares their cores. Let those end first, or ask for a larger job."
            )
        return None
    whole, shares = {host.name: host for host in allocation.hosts}, {}
    for rest, share in zip(free, _spread(count, replace(allocation, hosts=free)), strict=False):
        assert rest.pool is not None
        host = whole[rest.name]
        shares[host] = Pool(host.core_count if share <= rest.core_count else host.cpus, rest.pool.cpus[:share], ())
    return shares


def _spread(count: int | None, allocation: Allocation) -> tuple[int, ...]:
    sizes = [host.cpus for host in allocation.hosts]
    if count is None:
        return tuple(sizes)
    if count > sum(sizes):
        if not allocation.local:
            raise MPITooManyRanks(
                f"{count:,} slots were asked for, but {allocation.source} has {counted(sum(sizes), 'CPU')} on "
                f"{counted(len(sizes), 'node')}. Ask for fewer slots, or for a larger job."
            )
        if count > MAX_LOCAL_SLOTS:
            raise InvalidValue(f"{count:,} slots are more than the limit of {MAX_LOCAL_SLOTS:,} for one machine.")
        warn(f"Oversubscribed: {count} slots on {counted(sizes[0], 'CPU')}. Tasks run unpinned.")
        return (count,)
    shares = [0] * len(sizes)
    for done, node in enumerate(sorted(range(len(sizes)), key=lambda node: (sizes[node], -node))):
        shares[node] = min(sizes[node], count // (len(sizes) - done))
        count -= shares[node]
    return tuple(shares) if all(shares) else (1,) * sum(shares)


def _marks_of_ranks(machine: Machine, world: World, exclude: Hosts) -> tuple[Allocation, dict[str, avoided.Mark]]:
    """The nodes that have ranks, each with a CPU for a rank, and those of them that are to be avoided."""
    job = machine.job
    names = {short_name(host.name): host.name for host in job.hosts}
    counts = collections.Counter(map(short_name, world.names))
    if not job.local and (unknown := sorted(counts.keys() - names.keys())):
        _refuse_nodes_that_are_out(_marks(machine, job, exclude), f"{job.source} has no node named {unknown[0]}")
    hosts = tuple(Host(names.get(name, name), ranks) for name, ranks in counts.items())
    with_ranks = replace(job, hosts=hosts, source=f"{job.title}, among those with a rank,")
    return with_ranks, _marks(machine, with_ranks, exclude)


def _refuse_nodes_that_are_out(marks: Mapping[str, avoided.Mark], why: str) -> None:
    if out := [f"{name} ({mark.why})" for name, mark in marks.items() if mark.standing == "out"]:
        raise InvalidValue(
            f"The work is to keep off {brief(', '.join(out), 200)}, but a launcher has already placed its ranks, and "
            f"{why}. Run the lines with 'mpirun-kit farm' or the script with python, without the launcher."
        )


def _usable_ranks(machine: Machine, world: World, count: int | None, launcher: str | None, exclude: Hosts) -> list[int]:
    """The ranks that get a slot. One on a node to avoid gets none, though rank 0 still coordinates from there."""
    allocation = _without_bad_nodes(*_marks_of_ranks(machine, world, exclude), count)
    usable = {short_name(host.name) for host in allocation.hosts}
    ranks = [rank for rank, name in enumerate(world.names) if short_name(name) in usable]
    if launcher or (count or 0) > len(ranks):
        asked = f"the launcher {launcher}" if launcher else f"{count} slots"
        raise InvalidValue(
            f"The farm was asked for {asked}, but it is already running under a launcher, and can use "
            f"{counted(len(ranks), 'rank')} of one slot each. Leave that option out, or start it without the launcher."
        )
    return ranks[:count]


def _of_ranks(machine: Machine, world: World, ranks: Sequence[int]) -> FarmNodes:
    is_shared = len(set(world.names)) < len(world.names)
    on_host: collections.Counter[str] = collections.Counter()
    hosts, pools = [], []
    for rank in ranks:
        name = world.names[rank]
        hosts.append(Host(f"{name}/{rank}" if is_shared else name, 1, 0))
        pools.append(Pool(0, (on_host[name],), ()))
        on_host[name] += 1
    allocation = Allocation(LOCAL, tuple(hosts), "the launcher's ranks")
    return FarmNodes(machine, allocation, tuple(pools), ranks=tuple(ranks), environ=world.environ)


def nodes_in_place(slots: int) -> FarmNodes:
    """The launcher's ranks if there are any, else ``slots`` on this machine, whatever the job holds."""
    world = under_launcher.join()
    machine = Machine.find(Target(site="none"), dict(os.environ))
    if world is None:
        return FarmNodes(machine, this_machine(os.environ), (_pool(slots),))
    _refuse_nodes_that_are_out(_marks_of_ranks(machine, world, ())[1], "mpiserial uses every rank")
    return _of_ranks(machine, world, range(len(world.names)))


def observing_of(resources: FarmNodes, token: str, state: str | os.PathLike[str] | None) -> Observing:
    machine, home = resources.machine, os.getcwd()
    own = [os.path.dirname(mpirun_kit.__file__), claims_folder(), *([os.fspath(state)] if state else [])]
    own = [path for path in map(os.path.realpath, own) if not holds(path, home)]
    system = [os.path.expanduser(path) for path in _SYSTEM.split()]
    sites = [os.path.normpath(path) for path in machine.site.system_folders]
    counted = [home] if any(holds(path, home) for path in (*system, *sites)) else []
    in_order = ("-", own), ("+", counted), ("-", sites), ("+", ["/usr/local"]), ("-", system)
    rules = [sign + path for sign, paths in in_order for path in paths]
    return Observing(
        has_state=state is not None,
        places=tuple(Places.of(home, os.path.realpath(machine.environ.get("TMPDIR") or "/tmp"))),  # type: ignore[arg-type]
        rules="".join(f":{rule}" for rule in rules if ":" not in rule),
        logs=os.path.join(descriptors.memory_folder(), "mpirun_kit."),
        token=token,
        why_absent=library.why_absent(machine.environ, machine.site.observe),
    )


class _Busy(Holding):
    """What a farm's tasks are using just now. It changes too fast for another farm to follow."""


class LedgerEntries:
    """Keeps a farm and the ledger in step. ``in_use`` asks the engine, and gives None if that does not answer."""

    def __init__(
        self,
        resources: FarmNodes,
        in_use: Callable[[], dict[int, InUse] | None],
        post: Callable[[dict[int, Withheld]], object],
    ) -> None:
        self._in_use, self._post, self._pools = in_use, post, resources.pools
        shares = zip(resources.allocation.hosts, resources.pools, strict=True)
        hosts = tuple(replace(host, gpus=len(pool.gpus)) for host, pool in shares)
        self._allocation = replace(resources.allocation, hosts=hosts)
        self._reserved_memory: dict[str, int] = {}
        self._withheld: dict[int, Withheld] = {}
        self._fixed: Holding | None = None
        with ledger.changed:
            if not resources.partial and any(isinstance(each, _Busy) and each.pools() for each in ledger.holdings):
                warn("Another farm of this script is at work on the same cores. Give each farm slots= to part them.")
            if resources.partial:
                own = {host.name: pool._replace(gpus=()) for host, pool in zip(hosts, self._pools, strict=True)}
                self._fixed = ledger.hold(own)
            ledger.listen(self._look)
            self._busy = ledger.add(_Busy(self._busy_pools, memory=self._reserved_memory))

    @property
    def free_slots(self) -> int:
        return sum(len(pool.cpus) for pool in self._pools) - sum(len(each.cpus) for each in self._withheld.values())

    def close(self) -> None:
        ledger.ignore(self._look)
        for holding in filter(None, (self._busy, self._fixed)):
            ledger.release(holding)

    def _busy_pools(self) -> dict[str, Pool]:
        """What the tasks are using now. It also brings their memory up to date, which the ledger reads next."""
        hosts, in_use = self._allocation.hosts, self._in_use()
        if in_use is None:
            return {host.name: pool for host, pool in zip(hosts, self._pools, strict=True)}
        self._reserved_memory.clear()
        self._reserved_memory.update({hosts[node].name: used.memory for node, used in in_use.items()})
        return {hosts[node].name: self._pool_of(node, used) for node, used in in_use.items()}

    def _pool_of(self, node: int, used: InUse) -> Pool:
        """What a node's tasks hold. An agent takes its lowest free slots, and does not say which GPUs."""
        pool, withheld = self._pools[node], self._withheld.get(node, Withheld())
        spoken_for = used.slots | withheld.cpus
        likely = [position for position in range(len(pool.cpus)) if position not in spoken_for]
        positions = sorted([*used.slots, *likely[: max(0, used.cpus - len(used.slots))]])
        return Pool(pool.slots, tuple(pool.cpus[position] for position in positions), pool.gpus if used.gpus else ())

    def _look(self) -> None:
        ignored = [each for each in ledger.holdings if isinstance(each, _Busy) or each is self._fixed]
        withheld = {}
        if len(ignored) < len(ledger.holdings):
            free = {host.name: host for host in ledger.free(self._allocation, ignored)}
            for node, host in enumerate(self._allocation.hosts):
                if host.name in free and (taken := self._taken(host, free[host.name], self._pools[node])):
                    withheld[node] = taken
        if withheld != self._withheld:
            self._withheld = withheld
            self._post(withheld)

    def _taken(self, whole: Host, free: Host, own: Pool) -> Withheld | None:
        assert free.pool is not None
        free_cpus = set(free.pool.cpus)
        cpus = frozenset(position for position, slot in enumerate(own.cpus) if slot not in free_cpus)
        gpus = frozenset(position for position, gpu in enumerate(own.gpus) if gpu not in free.pool.gpus)
        if free.cpus == whole.cpus and not gpus:
            return None
        return Withheld(frozenset() if self._fixed else cpus, gpus, (whole.memory or 0) - (free.memory or 0))
