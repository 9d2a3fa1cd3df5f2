"""A farm's entries in the ledger of the job: what it keeps from other work, and what it leaves to other work.

A farm of the whole job holds only its busy slots, and gives way to launches. One with fewer ``slots=`` holds those for
as long as it is open. The engine's thread never calls this, since the ledger's lock can be held for long.
"""

from collections.abc import Callable
from dataclasses import replace

from mpirun_kit.errors import warn
from mpirun_kit.farm.engine.farm_nodes import FarmNodes
from mpirun_kit.farm.tasks.shapes import InUse
from mpirun_kit.farm.wire.messages import Withheld
from mpirun_kit.launch.sharing import Holding, ledger
from mpirun_kit.placement.allocation import Host, Pool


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
