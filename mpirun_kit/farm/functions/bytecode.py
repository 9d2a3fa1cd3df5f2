"""What a function's code does, apart from how its source is laid out."""

import dis
import functools
from bisect import bisect_left
from collections.abc import Iterator
from types import CodeType

_WITHOUT_EFFECT = ("NOP", "EXTENDED_ARG", "NOT_TAKEN")  # a NOP only marks a line
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))


def _steps(code: CodeType) -> Iterator[tuple[dis.Instruction, str, object]]:
    """Each step's instruction, name and operand. From Python 3.13, two steps on one line may be one instruction."""
    for step in dis.get_instructions(code):
        name = step.opname.replace("_BORROW", "")  # which only spares a reference
        if name.count("_FAST") == 2:
            second = max(name.rfind("LOAD_"), name.rfind("STORE_"))
            yield step, name[: second - 1], step.argval[0]
            yield step, name[second:], step.argval[1]
        elif name not in _WITHOUT_EFFECT:
            yield step, name, code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval


@functools.lru_cache(maxsize=256)
def listing(code: CodeType) -> list[tuple[object, ...]]:
    """Its steps and its handlers of exceptions. A place is a step's number, and constants stand by value."""
    steps = list(_steps(code))
    place = functools.partial(bisect_left, [step.offset for step, _, _ in steps])
    listed: list[tuple[object, ...]] = [
        (name, place(step.argval) if step.opcode in _JUMPS else operand) for step, name, operand in steps
    ]
    for at in range(1, len(listed)):
        if listed[at] == ("STORE_NAME", "__firstlineno__"):  # of a class, from Python 3.13
            listed[at - 1] = ()
    for entry in getattr(dis.Bytecode(code), "exception_entries", ()):
        listed += [(at, place(entry.target), entry.depth) for at in range(place(entry.start), place(entry.end))]
    return listed


@functools.lru_cache(maxsize=1024)
def dotted_names(code: CodeType) -> frozenset[tuple[str, ...]]:
    """Each name that it takes from outside, with the attributes that follow, as in ``params.grid.size``."""
    found: list[list[str]] = [[]]
    for _, name, operand in _steps(code):
        if name.endswith(("LOAD_GLOBAL", "LOAD_NAME", "DEREF")) or (
            name.startswith("LOAD_FAST") and operand in code.co_freevars
        ):
            found.append([str(operand)])
        elif name in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR") and found[-1]:
            found[-1].append(str(operand))
        elif name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            found += [str(operand)], []
        elif found[-1]:
            found.append([])
    inner = (dotted_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(tuple(each) for each in found if each).union(*inner)


@functools.lru_cache(maxsize=1024)
def assigned_by(code: CodeType) -> frozenset[str]:
    """The globals and attributes that it can set. If it stores an item anywhere, that is all that it names."""
    steps = [(name, operand) for _, name, operand in _steps(code)]
    if any(
        name == "STORE_SUBSCR" or operand in ("setdefault", "append")
        for name, operand in steps
        if not isinstance(operand, CodeType)
    ):
        return frozenset(code.co_names)
    return frozenset(str(operand) for name, operand in steps if name in ("STORE_GLOBAL", "STORE_ATTR"))


@functools.lru_cache(maxsize=256)
def globals_of(code: CodeType) -> frozenset[str]:
    """The names that it looks up among its globals. An attribute of the same name is not one."""
    own = (step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "LOAD_NAME")))
    return frozenset(own).union(*(globals_of(each) for each in code.co_consts if isinstance(each, CodeType)))
