"""A run's time and memory, summed for each function or program."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mpirun_kit.farm.state.history import History
from mpirun_kit.units import size_text

_HEADROOM = 1.2


@dataclass(slots=True)
class KindUse:
    name: str
    tasks: int = 0
    seconds: float = 0
    cpu_seconds: float = 0
    peak_memory: int = 0
    ran_out: bool = False  # so that its peak is less than it needs

    @property
    def suggested_memory(self) -> str:
        """What to reserve for each next time, as a round size. Nothing, where that is not known."""
        if not self.peak_memory or self.ran_out:
            return ""
        wanted = self.peak_memory * _HEADROOM
        step = max(16 << 20, 1 << (int(wanted).bit_length() - 4))
        return size_text(math.ceil(wanted / step) * step)


def by_kind(history: History) -> list[KindUse]:
    """The longest first. A reused task counts as it did in the run that did it."""
    kinds: dict[str, KindUse] = {}
    by_first_word: dict[str, KindUse] = {}  # of lines, which is quicker than working out the kind of each

    def named(name: str) -> KindUse:
        return kinds.get(name) or kinds.setdefault(name, KindUse(name))

    for row in history.rows.values():
        if not row.attempts:
            continue
        if not row.add.line or "=" in (word := row.add.key.partition(" ")[0]):
            use = named(row.kind)
        else:
            use = by_first_word.get(word) or by_first_word.setdefault(word, named(row.kind))
        ran = False
        for end in row.attempts:
            if end.node and end.start:
                ran = True
                use.seconds += end.end - end.start
                use.cpu_seconds += end.cpu
                if end.peak > use.peak_memory:
                    use.peak_memory = end.peak
                if end.cause:
                    use.ran_out |= end.cause == "out of memory" and end.state == "failed"
        use.tasks += ran
    for batch in history.batches:
        use = named(history.rows[batch.id].kind)
        use.tasks += len(batch.sizes)
        use.seconds += batch.start and batch.end - batch.start
        use.cpu_seconds += batch.cpu
        use.peak_memory = max(use.peak_memory, batch.peak)
    return sorted((use for use in kinds.values() if use.tasks), key=lambda use: -use.seconds)
