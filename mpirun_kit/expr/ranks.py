"""Sets of MPI ranks. Adding and multiplying take constant time, whatever the counts."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import FrozenInstanceError, dataclass, field, fields, replace
from typing import Any

import mpirun_kit
from mpirun_kit.errors import InvalidRunArgument, InvalidValue, MPIMixed
from mpirun_kit.expr import arguments
from mpirun_kit.expr.arguments import shown
from mpirun_kit.expr.discarded import Tracked, Usage, derived, usage_of
from mpirun_kit.units import size, size_text, whole

MAX_RANKS = 2**31 - 1  # MPI counts ranks in a C int
_NEWER_FIELDS = ("memory_each", "prefix_words", "module_names", "trusts_exit", "appnum")


class MPIRanks(Tracked):
    """Ranks in order. Every method and operator returns a changed copy, and a setting applies to every rank."""

    __slots__ = ()
    __iter__ = None  # or Python would iterate for ever through __getitem__

    def nranks(self) -> int:
        """How many ranks there are."""
        raise NotImplementedError

    def check_serial(self) -> tuple[bool, bool]:
        """Whether there are ``mpiserial`` ranks, and whether there are ``mpi`` ranks."""
        raise NotImplementedError

    def groups(self) -> Iterator[tuple[MPIRank, int]]:
        """Each run of equal ranks, as the rank and its count."""
        current, total = None, 0
        for part, count in _runs(self):
            cycle = [(part, count)] if isinstance(part, MPIRank) else list(part.groups())
            for _ in range(1 if isinstance(part, MPIRank) else count):
                for rank, ranks in cycle:
                    if current is not None and rank != current:
                        yield current, total
                        total = 0
                    current, total = rank, total + ranks
        if current is not None:
            yield current, total

    def expand_iter(self, expand: bool) -> Iterator[tuple[MPIRank, int]]:
        """``groups()`` or, with ``expand``, every rank with a count of 1."""
        return ((rank, 1) for rank, count in self.groups() for _ in range(count)) if expand else self.groups()

    def __mul__(self, factor: int) -> MPIRanks:
        if not hasattr(factor, "__index__"):
            raise TypeError(f"Ranks can be multiplied only by an int, not {factor!r}. Use int(), or // for a quotient.")
        count = operator.index(factor)
        if count < 0:
            raise InvalidValue(f"Ranks cannot be multiplied by {count}. Use 0 to switch a group off.")
        return _join(((self, count),))

    __rmul__ = __mul__

    def __add__(self, other: MPIRanks) -> MPIRanks:
        if not isinstance(other, MPIRanks):
            raise InvalidRunArgument(f"Cannot add {shown(other)} to ranks. Wrap a program in mpi() or mpiserial().")
        return _join(((self, 1), (other, 1)))

    def __radd__(self, other: Any) -> MPIRanks:
        return self if isinstance(other, int) and other == 0 else self + other  # sum() starts from 0

    def _no_redirect(self, other: Any) -> Any:
        raise TypeError("Ranks have no streams of their own. Redirect the launch: mpirun(ranks) > 'file'.")

    __lt__ = __gt__ = __ge__ = __lshift__ = __rshift__ = __or__ = _no_redirect

    def __getitem__(self, args: Any) -> MPIRanks:
        more = arguments.arguments(args)
        return self._change("[...]", lambda runner: runner[more], lambda rank: {"argv": rank.argv + more})

    def env(self, /, **values: Any) -> MPIRanks:
        """Set variables for these ranks alone."""
        return self._change(
            ".env(...)",
            lambda runner: runner.env(**values),
            lambda rank: {"environ": arguments.variables(rank.environ, values)},
        )

    def cd(self, directory: str | os.PathLike[str]) -> MPIRanks:
        """Run these ranks in ``directory``."""
        cwd = arguments.name(directory, "A directory")
        return self._change(".cd(...)", lambda runner: runner.cd(cwd), lambda _: {"cwd": cwd})

    def prefix(self, *words: Any) -> MPIRanks:
        """Put a container, a profiler or another command in front of these ranks, and of any earlier prefix."""
        more = arguments.prefix_words(words)
        return self._change(".prefix(...)", lambda r: r.prefix(more), lambda r: {"prefix_words": more + r.prefix_words})

    def modules(self, *names: Any) -> MPIRanks:
        """Run these ranks with these environment modules loaded, over those of the script."""
        more = arguments.module_names(names)
        return self._change(
            ".modules(...)", lambda r: r.modules(more), lambda r: {"module_names": r.module_names + more}
        )

    def _change(self, call: str, serial: Callable[[Any], Any], other: Callable[[MPIRank], dict[str, Any]]) -> MPIRanks:
        """Change a serial rank's command with one function, and give any other rank the fields from the other."""
        return change_each(self, call, lambda rank: {"runner": serial(rank.runner)} if rank.runner else other(rank))

    def _set(self, call: str, **changes: Any) -> MPIRanks:
        return change_each(self, call, lambda _: changes)

    def rpn(self, ranks_per_node: int) -> MPIRanks:
        """Put this many ranks on a node, and give each group its nodes to itself. 0 removes the setting."""
        return self._set(".rpn(...)", per_node=whole(ranks_per_node, "Ranks per node", 0))

    def cpus(self, count: int) -> MPIRanks:
        """Give each rank this many CPUs. The default is its number of threads."""
        return self._set(".cpus(...)", cpus_each=whole(count, "CPUs per rank"))

    def gpus(self, count: int) -> MPIRanks:
        """Give each rank this many GPUs of its own."""
        return self._set(".gpus(...)", gpus_each=whole(count, "GPUs per rank", 0))

    def memory(self, amount: int | str) -> MPIRanks:
        """Say how much memory each rank needs, such as ``"6G"``. Ranks are spread over nodes so that they fit."""
        return self._set(".memory(...)", memory_each=size(amount, "Memory per rank"))

    def turbo(self, flag: bool = True) -> MPIRanks:
        """Ask for the highest CPU frequency."""
        return self._set(".turbo()", fastest=bool(flag))

    def trust_exit(self) -> MPIRanks:
        """Judge these ranks by their exit status alone, as for coarrays or a model that never calls MPI_Finalize."""
        return self._set(".trust_exit()", trusts_exit=True)

    def addlocalopts(self, options: Any) -> MPIRanks:
        """Add words to the launcher's options for these ranks."""
        more = arguments.options(options)
        return change_each(self, ".addlocalopts(...)", lambda rank: {"options": rank.options + more})

    addlocalopt = addlocalopts

    def setlocalopts(self, options: Any) -> MPIRanks:
        """Replace the launcher's options for these ranks."""
        return self._set(".setlocalopts(...)", options=arguments.options(options))

    def _common(self, attribute: str) -> Any:
        values = {getattr(rank, attribute) for rank in distinct(self)}
        return values.pop() if len(values) == 1 else None

    def localoptiter(self) -> Iterator[str]:
        """The local options, if all ranks have the same."""
        return iter(self._common("options") or ())

    def haslocalopts(self) -> bool:
        """Whether any rank has local options."""
        return any(rank.options for rank in distinct(self))

    @property
    def threads(self) -> int | None:
        """The count given to ``openmp``, if all ranks have the same."""
        return self._common("openmp") or None

    @property
    def ranks_per_node(self) -> int:
        """The count given to ``rpn``, if all ranks have the same, else 0."""
        return self._common("per_node") or 0

    @property
    def turbomode(self) -> bool:
        """Whether all ranks ask for ``turbo``."""
        return bool(self._common("fastest"))

    def to_shell(self) -> str:
        """Shell text that launches these ranks on this machine."""
        return mpirun_kit.mpirun(self).to_shell()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MPIRanks) or self.nranks() != other.nranks():
            return False
        if self.nranks() == 1:
            return _key(self) == _key(other)
        mine = _runs(self)
        theirs = _runs(other)
        if len(mine) == len(theirs) and all(
            a[1] == b[1] > 1 and a[0] == b[0] for a, b in zip(mine, theirs, strict=True)
        ):
            return True  # spares expanding a long cycle
        return all(a == b for a, b in zip(self.groups(), other.groups(), strict=False))

    def __hash__(self) -> int:
        return hash((self.nranks(), self.nranks() and _key(self)))


@dataclass(frozen=True, eq=False)
class MPIRank(MPIRanks):
    """One rank: an MPI program, or with ``runner`` a serial command. ``openmp`` is 0 for no stated count."""

    argv: tuple[str, ...] = ()
    runner: Any = None  # a Runner, whose module imports this one
    environ: arguments.Variables = ()
    cwd: str | None = None
    openmp: int | None = None
    per_node: int = 0
    cpus_each: int = 0
    gpus_each: int = 0
    fastest: bool = False
    options: tuple[str, ...] = ()
    _usage: Usage = field(default_factory=Usage)
    memory_each: int = 0
    prefix_words: tuple[str, ...] = ()
    module_names: tuple[str, ...] = ()
    trusts_exit: bool = False
    appnum: int = 0  # set only to keep it apart from an equal program before it

    def __getstate__(self) -> dict[str, Any]:
        """Its fields. Stored digests are made from them, so a newer field is left out unless set."""
        return {name: value for name, value in vars(self).items() if name not in _NEWER_FIELDS or value}

    def args(self) -> Iterator[str]:
        """The program and its arguments."""
        return iter(self.runner.args() if self.runner else self.argv)

    def getenv(self, name: str) -> str:
        """A value set by ``env``. Raises KeyError if there is none."""
        return str(self.runner.getenv(name)) if self.runner else dict(self.environ)[name]

    def nranks(self) -> int:
        return 1

    def check_serial(self) -> tuple[bool, bool]:
        return self.runner is not None, self.runner is None

    def __repr__(self) -> str:
        result = f"mpiserial({self.runner!r})" if self.runner else f"mpi({self.argv[0]!r})"
        if self.openmp is not None:
            result = f"openmp({result}, {self.openmp})" if self.openmp else f"openmp({result})"
        result += arguments.settings_repr(self)
        calls = {"rpn": self.per_node, "cpus": self.cpus_each, "gpus": self.gpus_each}
        result += "".join(f".{method}({count})" for method, count in calls.items() if count)
        result += f".memory({size_text(self.memory_each)!r})" if self.memory_each else ""
        result += ".turbo()" if self.fastest else ""
        result += ".trust_exit()" if self.trusts_exit else ""
        return result + (f".addlocalopts({list(self.options)})" if self.options else "")


@dataclass(frozen=True, eq=False)
class _Joined(MPIRanks):
    """Parts with a count each. A long sum is a deep tree, so only cycles are walked by recursion."""

    parts: tuple[tuple[MPIRanks, int], ...]
    size: int
    serial: bool
    _usage: Usage = field(default_factory=Usage)

    def nranks(self) -> int:
        return self.size

    def check_serial(self) -> tuple[bool, bool]:
        return self.serial, bool(self.size) and not self.serial

    def __reduce__(self) -> tuple[Any, ...]:
        return _join, (tuple(_runs(self)),)

    def __repr__(self) -> str:
        terms = (
            repr(part) if count == 1 else f"{part!r}*{count}" if isinstance(part, MPIRank) else f"({part!r})*{count}"
            for part, count in _runs(self)
        )
        return " + ".join(terms) or "mpi('none')*0"


def _runs(ranks: MPIRanks) -> list[tuple[MPIRanks, int]]:
    """Pairs of a rank, or a cycle of several, and its count. Equal neighbours are merged."""
    runs: list[tuple[MPIRanks, int]] = []
    todo = [(ranks, 1)]
    while todo:
        part, count = todo.pop()
        if isinstance(part, _Joined):
            inner = part.parts if count == 1 else _runs(part)
            if count == 1 or len(inner) == 1:
                todo.extend((item, times * count) for item, times in reversed(inner))
                continue
        elif runs and runs[-1][0] == part:
            count += runs.pop()[1]
        runs.append((part, count))
    return runs


_STATE = operator.attrgetter(*(each.name for each in fields(MPIRank) if each.name != "_usage"))


def _key(ranks: MPIRanks) -> object:
    """All that tells the first rank from another."""
    return _STATE(ranks if isinstance(ranks, MPIRank) else next(distinct(ranks)))


def change_each(ranks: MPIRanks, call: str, change: Callable[[MPIRank], dict[str, Any]]) -> MPIRanks:
    """A copy in which each rank has the fields that ``change`` gives it. ``call`` is how the user asked for that."""
    if not isinstance(ranks, MPIRank):
        changed = _join(tuple((change_each(part, call, change), count) for part, count in _runs(ranks)))
        return derived(ranks, call, parts=changed.parts)
    changes = change(ranks)
    if "runner" in changes:
        usage_of(changes["runner"]).use()
    return derived(ranks, call, **changes)


def side_by_side(programs: Sequence[MPIRanks]) -> MPIRanks:
    """The sum of some programs, in which each has an MPI_APPNUM of its own, though it may equal its neighbour."""
    parts = [program for program in programs if program.nranks()]
    for index in range(1, len(parts)):
        if _key(parts[index]) == _key(parts[index - 1]):
            parts[index] = replace(next(distinct(parts[index])), appnum=index) * parts[index].nranks()
    return programs[0] if len(programs) == 1 else _join(tuple((part, 1) for part in parts))


def distinct(ranks: MPIRanks) -> Iterator[MPIRank]:
    """Each rank as it was written, without its repeats."""
    for part, _ in _runs(ranks):
        yield from (part,) if isinstance(part, MPIRank) else distinct(part)


def _refuse_assignment(ranks: MPIRanks, name: str, value: object) -> None:
    way = {"turbomode": "ranks.turbo()", "threads": "openmp(ranks, n)", "ranks_per_node": "ranks.rpn(n)"}
    raise FrozenInstanceError(f"Ranks are immutable, so {name} cannot be set. Write ranks = {way.get(name, '...')}.")


for _kind in (MPIRank, _Joined):  # a frozen dataclass may not define this itself
    _kind.__setattr__ = _refuse_assignment  # type: ignore[method-assign, assignment]


def _join(parts: tuple[tuple[MPIRanks, int], ...]) -> _Joined:
    for part, _ in parts:
        usage_of(part).run()
    parts = tuple((part, count) for part, count in parts if count and part.nranks())
    total = sum(part.nranks() * count for part, count in parts)
    if total > MAX_RANKS:
        raise InvalidValue(f"{total:,} ranks are more than MPI can number ({MAX_RANKS:,}). Check the factors.")
    kinds = {part.check_serial()[0] for part, _ in parts}
    if len(kinds) > 1:
        raise MPIMixed(
            "Serial (mpiserial) and MPI (mpi) ranks cannot be mixed in one launch: the MPI ranks would wait for ever "
            "for the serial ones to join them. Launch them separately, or add both to a Farm."
        )
    return _Joined(parts, total, True in kinds)
