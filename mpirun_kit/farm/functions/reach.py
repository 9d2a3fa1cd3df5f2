"""What Python code reaches: the modules that it imports, and the variables that it reads by name."""

import dis
import functools
import importlib.util
import re
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType

from mpirun_kit.farm.functions import bytecode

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


def member(module: str, name: str = "") -> str:
    return f"{MEMBER}{module}{MEMBER}{name}"


def of_function(function: FunctionType) -> Reach:
    """What it reaches, with the members of modules that it names. A module that it hands on is reached whole."""
    code, scope, own = function.__code__, function.__globals__, function.__globals__.get("__name__", "")
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    free = {name: cell.cell_contents for name, cell in cells if not repr(cell).endswith("empty>")}
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    found = {member(each.__name__) for each in defaults if isinstance(each, ModuleType)}
    for first, *attributes in bytecode.dotted_names(code):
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
