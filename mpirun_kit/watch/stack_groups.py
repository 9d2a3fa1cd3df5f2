"""Merges the stacks of a launch's ranks, and says in a few lines where they are. Pure."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from mpirun_kit.process import topology
from mpirun_kit.units import brief
from mpirun_kit.watch.stack_tools import Frame, StackGroup

_MOST_LINES = 12  # of each kind
_FEW = 8  # ranks, whose hosts are named


class StackReport:
    """What the nodes have said. ``planned`` has each host with its ranks, and ``program_of`` names a rank's program."""

    def __init__(self, planned: Sequence[tuple[str, range]], program_of: Callable[[int], str]) -> None:
        self._planned = planned
        self._program_of = program_of
        self._places: dict[tuple[str, tuple[Frame, ...]], list[int]] = {}
        self._hosts: dict[int, str] = {}  # of the ranks that were seen
        self._states: dict[int, str] = {}  # of those that have no stack
        self._why = ""
        self._answered: set[int] = set()

    def add(self, node: int, answer: Mapping[str, Any]) -> None:
        host = self._planned[node][0]
        self._answered.add(node)
        self._why = self._why or answer["why"]
        for ranks, frames in answer["groups"]:
            stack = tuple(Frame(*frame) for frame in frames)
            by_program: dict[str, list[int]] = {}
            for rank in ranks:
                self._hosts[rank] = host
                by_program.setdefault(self._program_of(rank), []).append(rank)
            for program, own in by_program.items():
                self._places.setdefault((program, stack), []).extend(own)
        for rank, state in answer["states"]:
            self._hosts[rank] = host
            self._states[rank] = state

    def groups(self) -> tuple[StackGroup, ...]:
        """The ranks that are in the same place, the largest group first."""
        groups = (self._group(program, ranks, frames) for (program, frames), ranks in self._places.items())
        return tuple(sorted(groups, key=lambda group: (-len(group.ranks), group.ranks)))

    def _group(self, program: str, ranks: Iterable[int], frames: tuple[Frame, ...] = ()) -> StackGroup:
        ordered = tuple(sorted(ranks))
        return StackGroup(program, ordered, tuple(dict.fromkeys(map(self._hosts.__getitem__, ordered))), frames)

    def _left(self) -> list[StackGroup]:
        """The ranks of each program that are no longer on their nodes."""
        gone: dict[str, dict[int, str]] = {}
        for host, ranks in map(self._planned.__getitem__, sorted(self._answered)):
            for rank in itertools.filterfalse(self._hosts.__contains__, ranks):
                gone.setdefault(self._program_of(rank), {})[rank] = host
        return [StackGroup(name, tuple(own), tuple(dict.fromkeys(own.values())), ()) for name, own in gone.items()]

    def _who(self, group: StackGroup, limit: int) -> str:
        where = f"{brief(group.program, 60)}, on {brief(', '.join(group.hosts), limit)}"
        if len(group.ranks) == 1:
            return f"rank {group.ranks[0]} ({where})"
        ranks = brief(topology.ranges(group.ranks).replace(",", ", "), limit)
        if len(group.ranks) <= _FEW or limit > 1000:
            return f"{len(group.ranks):,} ranks ({ranks}; {where})"
        is_coupled = len({program for program, _ in self._places}) > 1
        return f"{len(group.ranks):,} ranks ({ranks}{f'; {brief(group.program, 60)}' if is_coupled else ''})"

    def _where(self, group: StackGroup, limit: int) -> str:
        return f"{self._who(group, limit)} {'is' if len(group.ranks) == 1 else 'are'} in {brief(group.place, 200)}"

    def summary(self) -> list[str]:
        """Less than a screen of lines. Where there are too many places, the commonest and the rarest are shown."""
        alike: dict[tuple[str, tuple[Frame, ...]], list[int]] = {}
        for (program, frames), ranks in self._places.items():
            alike.setdefault((program, frames[:2]), []).extend(ranks)
        places = sorted(alike.items(), key=lambda place: (-len(place[1]), min(place[1])))
        hidden = len(places) - _MOST_LINES
        if hidden > 0:
            places = places[: _MOST_LINES // 2] + places[-_MOST_LINES // 2 :]
        lines = [self._where(self._group(program, ranks, frames), 60) for (program, frames), ranks in places]
        if hidden > 0:
            lines.insert(_MOST_LINES // 2, f"... and {hidden:,} more places")
        return [*lines, *self._rest(60, _MOST_LINES)]

    def _rest(self, limit: int, most: int) -> Iterator[str]:
        for group in self._left()[:most]:
            yield f"{self._who(group, limit)} {'has' if len(group.ranks) == 1 else 'have'} already left"
        if silent := [host for node, (host, _) in enumerate(self._planned) if node not in self._answered]:
            yield f"no answer came from {brief(', '.join(silent), 2 * limit)}"
        if self._states:
            yield f"{'some ranks have no stack' if self._places else 'there are no stacks'}, since {self._why}"
        for rank in sorted(self._states)[:most]:
            yield f"{self._who(self._group(self._program_of(rank), [rank]), limit)}: {self._states[rank]}"
        if len(self._states) > most:
            yield f"... and {len(self._states) - most:,} more ranks"

    def whole(self) -> Iterator[str]:
        """The lines of the file."""
        everything = 1 << 30
        for group in self.groups():
            yield self._where(group, everything)
            yield from (f"    {frame}" for frame in group.frames)
            yield ""
        yield from self._rest(everything, everything)
