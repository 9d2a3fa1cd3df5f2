"""A node's CPU and GPU slots: which are free, and which CPUs each stands for."""

import heapq
from collections.abc import Sequence

from mpirun_kit.farm.wire.messages import Settings, Withheld
from mpirun_kit.process import topology


class Slots:
    """Hands out a node's CPUs and GPUs to its tasks.

    A slot is a position in the settings' list. None can be pinned to unless this process has the node's CPUs.
    """

    def __init__(self, settings: Settings) -> None:
        self.allowed = topology.allowed()
        self.free_cpus, self.free_gpus = list(range(len(settings.slots))), list(range(len(settings.gpus)))  # heaps
        self.withheld = Withheld()
        self._idle_cpus: list[int] = []  # that are withheld
        self._idle_gpus: list[int] = []
        machine = (
            topology.domains(self.allowed) if settings.pinnable and len(self.allowed) >= settings.divisions else []
        )
        whole = topology.slots(settings.divisions, machine) if machine else None
        self._table = whole and [whole[slot] for slot in settings.slots]
        self.shared = self.allowed if self._table else None  # the CPUs of tasks that are not pinned
        core_of = {cpu: core[0] for core in topology.cores(machine) for cpu in core}
        self._machine = machine
        self._core = [core_of[slot[0]] for slot in self._table or ()]
        self._has_siblings = len(set(self._core)) < len(self._core)

    @property
    def pinnable(self) -> bool:
        return self._table is not None

    def withhold(self, withheld: Withheld | None) -> None:
        """While other work is on the node, unpinned tasks keep to the slots that are left to the farm."""
        self.withheld = withheld or Withheld()
        idle_cpus, idle_gpus = [*self.free_cpus, *self._idle_cpus], [*self.free_gpus, *self._idle_gpus]
        self.free_cpus, self.free_gpus, self._idle_cpus, self._idle_gpus = [], [], [], []
        self.give_back(idle_cpus, idle_gpus)
        if self._table:
            left = [slot for slot in range(len(self._table)) if slot not in self.withheld.cpus]
            self.shared = self.mask(left) if withheld is not None and left else self.allowed

    def mask(self, slots: Sequence[int]) -> list[int]:
        assert self._table is not None
        return [cpu for slot in slots for cpu in self._table[slot]]

    def take_gpus(self, count: int) -> list[int]:
        return [heapq.heappop(self.free_gpus) for _ in range(count)]

    def take_cpus(self, count: int, pinned: bool, together: int) -> list[int]:
        """Slots on idle cores while there are any. Each ``together`` of them keep to a NUMA domain if they can."""
        if not pinned or not (self._has_siblings or (len(self._machine) > 1 and together > 1)):
            return [heapq.heappop(self.free_cpus) for _ in range(count)]
        free = set(self.free_cpus)
        busy = {core for slot, core in enumerate(self._core) if slot not in free}
        idle = {self._core[slot]: slot for slot in sorted(free, reverse=True) if self._core[slot] not in busy}
        whole, rest = divmod(count, together or 1)
        sizes = [together] * whole + ([rest] if rest else [])
        taken = [idle[core] for core in topology.choose_cores(sizes, self._machine, idle)]
        own = {self._core[slot] for slot in taken}
        siblings = sorted(free.difference(taken), key=lambda slot: (self._core[slot] not in own, slot))
        taken += siblings[: count - len(taken)]
        self.free_cpus[:] = sorted(free.difference(taken))
        return taken

    def give_back(self, cpu_slots: Sequence[int], gpu_slots: Sequence[int]) -> None:
        for slot in cpu_slots:
            heapq.heappush(self._idle_cpus if slot in self.withheld.cpus else self.free_cpus, slot)
        for slot in gpu_slots:
            heapq.heappush(self._idle_gpus if slot in self.withheld.gpus else self.free_gpus, slot)
