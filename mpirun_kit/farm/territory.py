"""The nodes and slots that a farm works on, and how its agents get there."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from mpirun_kit.errors import InvalidValue, MPIDisabled, MPITooManyRanks, warn
from mpirun_kit.expr.runner import Target
from mpirun_kit.farm import joined
from mpirun_kit.farm.scheduler import NodeSize
from mpirun_kit.launch.allocation import LOCAL, Allocation, Host
from mpirun_kit.launch.machine.choice import Machine
from mpirun_kit.launch.machine.sizing import this_machine
from mpirun_kit.process import cpus, devices
from mpirun_kit.units import counted, whole

MAX_LOCAL_SLOTS = 4096


@dataclass(frozen=True, slots=True)
class Territory:
    """``slots`` and ``gpus`` are the farm's share of each host. ``way`` is alone, launched or joined."""

    machine: Machine
    allocation: Allocation
    slots: tuple[int, ...]
    gpus: tuple[int, ...]
    way: str

    @property
    def sizes(self) -> list[tuple[int, int]]:
        return sorted(set(zip(self.slots, self.gpus, strict=True)))

    def size_of(self, node: int) -> NodeSize:
        host, limit = self.allocation.hosts[node], self.machine.site.launches_per_node
        launches = limit and max(1, limit - (self.way == "launched"))  # the agents are one
        cores = host.core_count if self.slots[node] <= host.cpus else None
        return NodeSize(self.slots[node], self.gpus[node], cores, host.memory, host.tasks, launches)


def survey(slots: int | None, launcher: str | None, site: str | os.PathLike[str] | None) -> Territory:
    """Under a launcher, every rank but the first serves from here on, and this does not return."""
    world = joined.join()
    count = None if slots is None else whole(slots, "The number of slots")
    machine = Machine.find(Target(launcher, os.fspath(site) if site else None), dict(os.environ))
    if world is not None:
        size = sum(host.cpus for host in machine.job.hosts)
        if len(world.names) == 1 < size and not machine.job.local and count is None:
            warn(
                f"The farm has one slot, since a launcher started it as one rank, but {machine.job.source} has "
                f"{size:,} CPUs. Start it without the launcher to use them all."
            )
        return _joined(machine, world.names, count, launcher)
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
    shares = _spread(count, allocation)
    hosts = allocation.hosts[: len(shares)]
    here = allocation.this_host()
    confined = not allocation.local and len(cpus.allowed()) < min(shares[0], os.cpu_count() or 1)  # by a small step
    alone = len(hosts) == 1 and hosts[0] is here and not named and not (confined and machine.job.interactive)
    if allocation.assumed:
        warn(allocation.assumed)
    if not alone and (absent := (choice := machine.choose()).absent):
        raise MPIDisabled(f"The farm cannot start its agents with {choice.launcher.name}: {absent}. Load its module.")
    guess = devices.count(os.environ) if here else 0
    gpus = tuple(guess if host.gpus is None else host.gpus for host in hosts)
    return Territory(machine, replace(allocation, hosts=hosts), shares, gpus, "alone" if alone else "launched")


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


def _joined(machine: Machine, names: list[str], count: int | None, launcher: str | None) -> Territory:
    if launcher or (count or 0) > len(names):
        asked = f"the launcher {launcher}" if launcher else f"{count} slots"
        raise InvalidValue(
            f"The farm was asked for {asked}, but it is already running under a launcher, as "
            f"{counted(len(names), 'rank')} of one slot each. Leave that option out, or start it without the launcher."
        )
    labels = names if len(set(names)) == len(names) else [f"{name}/{rank}" for rank, name in enumerate(names)]
    hosts = tuple(Host(label, 1, 0) for label in labels[:count])
    return Territory(
        machine, Allocation(LOCAL, hosts, "the launcher's ranks"), (1,) * len(hosts), (0,) * len(hosts), "joined"
    )


def survey_in_place(slots: int) -> Territory:
    """The launcher's ranks if there are any, else ``slots`` on this machine, whatever the job holds."""
    world = joined.join()
    machine = Machine.find(Target(site="none"), dict(os.environ))
    if world is not None:
        return _joined(machine, world.names, None, None)
    return Territory(machine, this_machine(os.environ), (slots,), (0,), "alone")
