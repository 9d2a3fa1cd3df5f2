"""What the set-up lines of a command file have set, for a line of work after them. Pure."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

_WORD = re.compile(r"[^\s;&|()<>'\"`]+")
_IS_EXPORTED = re.compile(r"declare -\w*x")
_SWITCH = re.compile(r"set [-+]o (allexport|errexit|nounset|verbose|xtrace)")  # which a line gets last of all


class Variable(NamedTuple):
    """A shell's variable. It ``is_spelled`` if the file wrote its value out, so that it is no accident of the job."""

    declaration: str
    value: str
    is_spelled: bool = False


UNSET = Variable("", "")


def _encoded(*commands: str) -> bytes:
    return "\n".join(commands).encode("utf-8", "surrogateescape")


@dataclass(eq=False)
class ShellSetup:
    """A shell's state. ``settings`` are commands. Variables that the farm has ``given`` count as the file's own."""

    earlier: dict[str, Variable] = field(default_factory=dict)
    functions: dict[str, str] = field(default_factory=dict)
    settings: list[str] = field(default_factory=list)
    commands: bytes = b""  # that give a new shell those three
    recent: dict[str, Variable] = field(default_factory=dict)
    changes: tuple[tuple[str, bytes], ...] = ()  # the commands for those, and for the directory
    given: dict[str, Variable] = field(default_factory=dict)
    counted: list[dict[str, str]] = field(
        default_factory=list
    )  # of the earlier ones, found once for all who share them
    cwd: str = "."
    step: int = 0

    @classmethod
    def of(cls, variables: dict[str, Variable], functions: dict[str, str], settings: list[str]) -> ShellSetup:
        parsing = [each for each in settings if each.startswith("shopt")]
        rest = [each for each in settings if each not in parsing and not _SWITCH.fullmatch(each)]
        declarations = [f"unset {name}; {each.declaration}" for name, each in variables.items()]
        return cls(variables, functions, settings, _encoded(*parsing, *declarations, *functions.values(), *rest))

    def after(self, changed: dict[str, Variable], cwd: str, last_cwd: str) -> ShellSetup:
        """The state one step later. A shell enters the directory anew at each, since it may have been made again."""
        changes = dict(self.changes[:-1])
        changes |= {name: _encoded(f"unset {name}; {each.declaration}") for name, each in changed.items()}
        changes["."] = _encoded(
            f"builtin cd {shlex.quote(cwd)} || exit 126; OLDPWD={shlex.quote(last_cwd)} # {self.step}"
        )
        return replace(self, recent=self.recent | changed, changes=tuple(changes.items()), cwd=cwd, step=self.step + 1)

    @property
    def variables(self) -> dict[str, Variable]:
        return self.given | self.earlier | self.recent

    @property
    def values(self) -> dict[str, str]:
        return {name: each[1] for name, each in self.variables.items()}

    def spells(self, name: str) -> bool:
        return self.recent.get(name, self.earlier.get(name, UNSET)).is_spelled

    def functions_reached(self, text: str) -> list[str]:
        """The definitions of those that the text calls, and of those that they call."""
        reached: dict[str, None] = {}
        texts = [text] if self.functions else []
        for each in texts:  # grows as it is walked
            fresh = [
                word for word in dict.fromkeys(_WORD.findall(each)) if word in self.functions and word not in reached
            ]
            reached.update(dict.fromkeys(fresh))
            texts += [self.functions[name] for name in fresh]
        return texts[1:]

    def of_consequence(self, text: str, named: Collection[str], counts: Callable[[str, str], bool]) -> Iterator[str]:
        """What its result may depend on: all that is exported, and the variables and functions that it names."""

        def counted(variables: dict[str, Variable]) -> dict[str, str]:
            return {
                name: declaration or name
                for name, (declaration, value, _) in variables.items()
                if counts(name, value) and (name in names or not declaration or _IS_EXPORTED.match(declaration))
            }

        variables, names = self.variables, {"IFS"}
        if not self.counted:
            self.counted.append(counted(self.given | self.earlier))
        names.update(named)
        own = {name: variables[name] for name in variables.keys() & {*names, *self.recent}}
        texts = self.counted[0] | dict.fromkeys(own, "") | counted(own)
        yield from filter(None, map(texts.get, sorted(texts)))
        yield from self.functions_reached(text)
        yield from (each for each in self.settings if not each.endswith(("xtrace", "verbose")) and "ulimit" not in each)
