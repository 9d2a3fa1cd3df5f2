"""What this process's launches and farms are using of the job, and which of its nodes are dead.

There is one ``ledger``, and any thread may call it. Only ``ask_scheduler`` can take long.

A Pool's ``cpus`` are slots as ``process.cpus.slots`` numbers them. Whoever holds one thread of a core holds the core.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from mpirun_kit.placement.allocation import Allocation, Host, Pool

if TYPE_CHECKING:
    from mpirun_kit.cluster.machine import Machine

Pools = Mapping[str, Pool]  # by the host's name
_ASK_EVERY = 2.0  # seconds


@dataclass(eq=False, repr=False)
class Holding:
    """What one launch or farm is using. ``ranks`` and ``memory``, in bytes, are by the host's name.

    ``pools`` is asked whenever somebody looks. Listeners do not hear when its answer changes.
    """

    pools: Callable[[], Pools]
    ranks: Mapping[str, int] = field(default_factory=dict)
    memory: Mapping[str, int] = field(default_factory=dict)


class Ledger:
    """The cores, GPUs and memory that this process's launches and farms hold.

    ``changed`` is notified of each change. Hold it to make ``free`` and ``hold`` one step.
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
        self, allocation: Allocation, besides: Collection[Holding] = (), others: Collection[Pools] = ()
    ) -> tuple[Host, ...]:
        """The live hosts in order, each cut down to what is not held, which may be nothing.

        Give the hosts at their full size. What ``besides`` holds counts as free. ``others`` are of other processes.
        """
        with self.changed:
            held = [(holding, holding.pools()) for holding in self._holdings if holding not in besides]
            gone = self.dead
        held += [(Holding(dict), pools) for pools in others]
        return tuple(_rest(host, held) for host in allocation.hosts if host.name not in gone)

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
        """Call ``listener`` after each change. The account is locked meanwhile, so it must be quick."""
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


ledger = Ledger()
os.register_at_fork(after_in_child=ledger.clear)  # a copy would never hear that anything was released
