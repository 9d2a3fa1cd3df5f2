"""What a function's bytecode does, apart from its source's layout, and the modules and variables that it reaches."""

import dis
import functools
import importlib.util
import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType

_WITHOUT_EFFECT = ("NOP", "EXTENDED_ARG", "NOT_TAKEN")  # a NOP only marks a line
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))

# A reach is a set of names. Each is a module's, or starts with one of these marks.
Reach = frozenset[str]
VARIABLE = "$"
ATTRIBUTE = "."  # which may be a submodule of a package that is reached
ANY_MODULE = "*"  # the code imports by a name that it computes. The start of that name may follow
CAPITALS = "^"  # a text that could be a variable's name
MEMBER = ":"  # of a module, as in :params:DT. With no name at its end it stands for them all
COMMAND_LINE = ":sys:argv"
MARKS = VARIABLE, ATTRIBUTE, ANY_MODULE, CAPITALS, MEMBER

_IMPORTERS = frozenset({"import_module", "__import__", "run_module", "resolve_name"})
_ENVIRON = frozenset({"environ", "getenv"})
_NEAR = 3  # instructions between the name environ and a variable's name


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


def member(module: str, name: str = "") -> str:
    return f"{MEMBER}{module}{MEMBER}{name}"


def of_function(function: FunctionType) -> Reach:
    """What it reaches, with the members of modules that it names. A module that it hands on is reached whole."""
    code, scope, own = function.__code__, function.__globals__, function.__globals__.get("__name__", "")
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    free = {name: cell.cell_contents for name, cell in cells if not repr(cell).endswith("empty>")}
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    found = {member(each.__name__) for each in defaults if isinstance(each, ModuleType)}
    for first, *attributes in dotted_names(code):
        value = free[first] if first in free else scope.get(first)
        found.add(member(own, "" if first in ("globals", "eval", "exec") else first))
        while isinstance(value, ModuleType) and attributes and attributes[0] != "__dict__":
            found.add(member(value.__name__, attributes[0]))
            value = vars(value).get(attributes.pop(0))
        if isinstance(value, ModuleType):
            found.add(member(value.__name__))
    for text in _texts(code.co_consts):  # as pandas reads a query
        found.update(member(own, name) for name in re.findall(r"(?<!\w)@([A-Za-z_]\w*)", text))
    if member("sys", "modules") in found:
        found.add(ANY_MODULE)
    return of_code(code, scope.get("__package__") or "") | found


@functools.lru_cache(maxsize=1024)
def of_code(code: CodeType, package: str = "") -> Reach:
    """What the code reaches. ``package`` is the one that relative imports start from."""
    inner = (of_code(each, package) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(_names(code, package)).union(*inner)


def _names(code: CodeType, package: str) -> Iterator[str]:
    yield from (ATTRIBUTE + name for name in code.co_names)
    texts = list(_texts(code.co_consts))
    if not _IMPORTERS.isdisjoint(code.co_names):
        yield ANY_MODULE
        yield from (text for text in texts if all(map(str.isidentifier, text.split("."))))
        yield from (ANY_MODULE + text for text in texts if re.fullmatch(r"[A-Za-z][\w.]*[._]", text))
    yield from (VARIABLE + name for text in texts for name in re.findall(r"\$\{?([A-Za-z_]\w*)", text))
    if "parse_args" in code.co_names or "parse_known_args" in code.co_names or "argv" in code.co_names:
        yield COMMAND_LINE
    yield from (CAPITALS + text for text in texts if text.isupper() and text.isidentifier())
    yield from (CAPITALS + name for text in texts for name in fields_of(text))
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            yield from _imported(step.argval, steps[index - 2].argval, steps[index - 1].argval, package)
        elif step.opname == "LOAD_CONST" and isinstance(step.argval, str) and step.argval.isidentifier():
            before = steps[max(0, index - _NEAR) : index]
            if any(each.opname != "LOAD_CONST" and each.argval in _ENVIRON for each in before):
                yield VARIABLE + step.argval


def _texts(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, (tuple, frozenset)):
            yield from _texts(constant)


def fields_of(text: str) -> list[str]:
    """The names in a template, such as ``{PDY}``, ``$PDY`` or ``%(PDY)s``, which the environment may fill."""
    return re.findall(r"(?:\{|\$|%\()([A-Za-z_]\w*)", text) if len(text) < 10_000 else []


def variables_in(names: Collection[str]) -> tuple[str, ...]:
    """The variables in a reach. Code that uses the environment at all may use any name, as by a helper or ``in``."""
    uses_environ = any(ATTRIBUTE + name in names for name in _ENVIRON)
    marks = (VARIABLE, CAPITALS) if uses_environ else (VARIABLE,)
    return tuple(sorted({name[1:] for name in names if name.startswith(marks)}))


def _imported(name: str, level: int, members: tuple[str, ...] | None, package: str) -> Iterator[str]:
    try:
        module = importlib.util.resolve_name("." * level + name, package)
    except ImportError:
        return
    yield module
    yield from (member(module, name.strip("*")) for name in members or [""])
    yield from (
        each for name in members or () if name != "*" for each in (f"{module}.{name}", member(f"{module}.{name}"))
    )
