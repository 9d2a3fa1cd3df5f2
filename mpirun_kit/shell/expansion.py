"""The values that a word of a script may have, as far as can be told without running it.

It is not known which branch a script takes, so a variable may have any of the values that it has been given.
"""

import functools
import itertools
import os.path
import re
from collections.abc import Callable, Iterable, Iterator

from mpirun_kit.shell.outline import closing, outline

Values = tuple[str, ...]  # the likeliest first
Variable = Callable[[str], Values]
UNKNOWN = "\0"  # in place of text that only running the script would give
BETWEEN = "\x1f"  # the elements of an array, or of $@
MOST_VALUES = 512
_MOST_EARLIER = 24  # values of a variable, beside those that it was given last
_LONGEST = 1 << 16  # characters of a value

_LITERAL = re.compile(r"""[^\\'"`$]+""")
_NAME = re.compile(r"\$([A-Za-z_]\w*|[0-9@*])")
_BRACED = re.compile(r"([A-Za-z_]\w*|[0-9]+|[@*])(?:\[([^]]*)\])?(:?[-=?]|%%?|##?|)(.*)", re.DOTALL)
_TRIMS: dict[str, Callable[[str], str]] = {
    "%/*": os.path.dirname,
    "##*/": os.path.basename,
    "%.*": lambda text: os.path.splitext(text)[0],
}


def distinct(values: Iterable[str]) -> Values:
    return tuple(itertools.islice(dict.fromkeys(values), MOST_VALUES))


def joined(parts: Iterable[Values], between: str = "") -> Values:
    values = map(between.join, itertools.islice(itertools.product(*parts), MOST_VALUES))
    return distinct(value if len(value) < _LONGEST else UNKNOWN for value in values)


def paths(name: str, directories: Callable[[], Values]) -> Values:
    """The directories are asked for only if the name is relative."""
    starts = ("",) if os.path.isabs(name) else directories()
    return distinct(os.path.normpath(os.path.join(start, name)) for start in starts)


def expand(word: str, variable: Variable) -> Values:
    if word.startswith("~/"):
        word = "$HOME" + word[1:]
    if word.startswith("(") and word.endswith(")"):  # an array
        elements = [
            each for command in outline(f": {word[1:-1]}".replace("\n", " ")).commands for each in command.words
        ]
        return joined((expand(each, variable) for each in elements[1:]), BETWEEN)
    return joined(list(_parts(word, variable)))


def _parts(word: str, variable: Variable) -> Iterator[Values]:
    at = 0
    is_quoted = False
    while at < len(word):
        end = at + 1
        if literal := _LITERAL.match(word, at):
            end = literal.end()
            yield (literal[0],)
        elif word[at] == '"':
            is_quoted = not is_quoted
        elif word[at] == "\\":
            end += 1
            yield (word[at + 1 : end].strip("\n"),)
        elif word[at] == "`" or (word[at] == "'" and not is_quoted):
            end = word.find(word[at], at + 1) + 1 or len(word)
            inner = word[at + 1 : end - 1]
            yield _printed(inner, variable) if word[at] == "`" else (inner,)
        elif word.startswith("$(", at):
            end = closing(word, at + 2, "(", ")")
            yield _printed(word[at + 2 : end - 1], variable)
        elif word.startswith("${", at):
            end = closing(word, at + 2, "{", "}")
            yield _braced(word[at + 2 : end - 1], variable)
        elif name := _NAME.match(word, at):
            end = name.end()
            yield variable(name[1])
        else:
            yield (word[at],)
        at = end


def _braced(text: str, variable: Variable) -> Values:
    if not (found := _BRACED.fullmatch(text)):
        return (UNKNOWN,)
    name, subscript, operator, operand = found.groups()
    values = variable(name)
    if subscript not in (None, "@", "*"):
        values = distinct(element for value in values for element in value.split(BETWEEN))
    if operator.endswith(("-", "=")):
        defaults = expand(operand, variable) if "" in values else ()
        return distinct((*filter(None, values), *defaults))
    if trim := _TRIMS.get(operator + operand):
        return distinct(map(trim, values))
    return values if operator.endswith("?") or not operator + operand else (UNKNOWN,)


def _printed(text: str, variable: Variable) -> Values:
    """What a command substitution gives, if it is one of those by which scripts find their files."""
    here = functools.partial(variable, "PWD")
    printed: Values = (UNKNOWN,)
    for command in outline(text).commands:
        name, *arguments = [word for word in command.words if word[0] != "-"] or [""]
        operands = expand(arguments[-1], variable) if arguments and name in _FINDERS else ()
        if name == "cd":
            entered = distinct(path for operand in operands for path in paths(operand, here))
            here = functools.partial(tuple, entered)
        elif name == "pwd":
            printed = here()
        elif name in ("readlink", "realpath"):
            found = (path for operand in operands for path in paths(operand, here))
            printed = distinct(path if UNKNOWN in path else os.path.realpath(path) for path in found)
        elif name in _FINDERS:
            printed = distinct(map(_FINDERS[name], operands))
        elif name:
            printed = (UNKNOWN,)
    return printed or (UNKNOWN,)


_FINDERS: dict[str, Callable[[str], str]] = {
    "basename": os.path.basename,
    "dirname": lambda path: os.path.dirname(path) or os.curdir,
    **dict.fromkeys(("cd", "command", "echo", "readlink", "realpath", "which"), str),
}


class Variables:
    """A shell's variables. A value is worked out only when it is needed, since few of them decide what is run."""

    def __init__(self, inherited: Variable) -> None:
        self._inherited = inherited
        self._assignments: dict[str, list[tuple[int, Callable[[], Values]]]] = {}
        self._count = 0

    def assign(self, name: str, values: Callable[[], Values]) -> None:
        self._assignments.setdefault(name, []).append((self._count, functools.cache(values)))
        self._count += 1

    def as_now(self) -> Variable:
        """Later assignments do not change it."""
        return functools.partial(self._values, self._count)

    def _values(self, count: int, name: str) -> Values:
        if name.isdigit() and name != "0":
            lists = (each.split(BETWEEN) for each in self._values(count, "@"))
            return distinct("".join(each[int(name) - 1 : int(name)]) for each in lists)
        name = "@" if name == "*" else name
        own = [values() for number, values in self._assignments.get(name, ()) if number < count]
        if not own:
            return self._inherited(name)
        earlier = distinct(itertools.chain(*reversed(own[:-1])))[:_MOST_EARLIER]
        return distinct(filter(None, (*own[-1], *earlier, *self._inherited(name)))) or ("",)
