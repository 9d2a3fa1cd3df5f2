"""The nodes and slots that a farm works on, and how its agents get there."""

import collections
import os
import pickle
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mpirun_kit.cluster import nesting
from mpirun_kit.cluster.machine import Machine, this_machine
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.errors import InvalidValue, MPIDisabled, MPITooManyRanks, term, warn
from mpirun_kit.expr.commands import Target
from mpirun_kit.farm.core.nodes import Member
from mpirun_kit.farm.engine import under_launcher
from mpirun_kit.farm.engine.under_launcher import World
from mpirun_kit.farm.tasks.shapes import NodeSize
from mpirun_kit.farm.wire.auth import SECRET
from mpirun_kit.farm.wire.messages import Settings
from mpirun_kit.launch.bad_nodes import avoided
from mpirun_kit.launch.sharing import Claim, Holding, ledger
from mpirun_kit.placement.allocation import LOCAL, Allocation, Host, Pool, host_list, short_name
from mpirun_kit.process import devices, signals, topology, tree
from mpirun_kit.process.variables import is_listed
from mpirun_kit.units import brief, counted, seconds, whole

MAX_LOCAL_SLOTS = 4096
Hosts = str | Iterable[str]
NodeVariables = Callable[[int], Mapping[str, str]]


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
            env=tuple({**unbound, **({} if self.ranks else own), **from_site, nesting.TASK: "1"}.items()),
            pinned_env=tuple(site.variables(environ, pinned=True).items() - from_site.items()),
            hidden_variables=(*of_launchers, *of_jobs, nesting.DEPTH, nesting.RANKS, SECRET, "TOTAL_TASKS"),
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
