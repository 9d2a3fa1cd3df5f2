"""What the lines of a command file that change the shell have set, for a command after them. Pure."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

_WORD = re.compile(r"[^\s;&|()<>'\"`]+")
_IS_EXPORTED = re.compile(r"declare -\w*x")


@dataclass(eq=False)
class ShellSetup:
    """``variables`` has each one's declaration and value, both empty if it was unset. ``settings`` are commands."""

    cwd: str
    variables: dict[str, tuple[str, str]]
    functions: dict[str, str]
    settings: list[str]
    source: str = ""  # the lines that did it

    def commands(self) -> str:
        """For a new shell. Its options come last, so that only the command itself is traced."""
        names = self.variables.keys()
        unsets = [f"unset {' '.join(names)}"] if names else []
        parsing = [each for each in self.settings if each.startswith("shopt")]
        rest = [each for each in self.settings if each not in parsing]
        declarations = [text for text, _ in self.variables.values()]
        return "\n".join([*parsing, *unsets, *declarations, *self.functions.values(), *rest])

    def spells(self, name: str) -> bool:
        """Whether the file has written a variable's value out, so that it is no accident of the job."""
        value = self.variables[name][1] if name in self.variables else None
        return value is not None and any(f"{name}={quote}{value}" in self.source for quote in ("", '"', "'"))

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
        for name, (declaration, value) in sorted(self.variables.items()):
            if counts(name, value) and (
                name in named or name == "IFS" or not declaration or _IS_EXPORTED.match(declaration)
            ):
                yield declaration or name
        yield from self.functions_reached(text)
        yield from (each for each in self.settings if not each.endswith(("xtrace", "verbose")) and "ulimit" not in each)
