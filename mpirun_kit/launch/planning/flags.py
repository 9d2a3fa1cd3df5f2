"""Launcher options that users and sites write as text."""

from __future__ import annotations

import re
from collections.abc import Iterable

# These would contradict the layout, which comes from the expression alone.
_COUNTS = re.compile(
    r"-[nNcd]\d*|--?(n|np|ntasks|nodes|ppn|perhost|npernode|ntasks-per-node|cpus-per-task|depth|multi-prog)|:"
)
_ALIASES = {"K": "kill-on-bad-exit", "K0": "kill-on-bad-exit", "K1": "kill-on-bad-exit", "m": "distribution"}
_ALIASES |= {"l": "label", "cpu_bind": "cpu-bind"}


def split_options(words: Iterable[str]) -> list[tuple[str, ...]]:
    """Words grouped into options, each with the values that follow it."""
    options: list[tuple[str, ...]] = []
    for word in words:
        if options and not re.match(r"--?[A-Za-z]", word):
            options[-1] += (word,)
        else:
            options.append((word,))
    return options


def option_name(word: str) -> str:
    """The name in ``--cpu-bind=cores``, however it is spelt."""
    name = word.partition("=")[0].lstrip("-")
    return _ALIASES.get(name, name)


def count_option(words: Iterable[str]) -> str | None:
    """The first of ``words`` that sets a number of ranks, nodes or CPUs."""
    return next((word for word in words if _COUNTS.fullmatch(word.partition("=")[0])), None)
