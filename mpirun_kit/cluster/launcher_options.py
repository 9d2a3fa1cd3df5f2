"""Options for a launcher that users and sites write as text."""

import re
import shlex
from collections.abc import Iterable

from mpirun_kit.errors import term
from mpirun_kit.plugins import known_texts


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
    return known_texts.OPTION_ALIASES.get(name, name)


def option_names(words: Iterable[str]) -> set[str]:
    """The names of the options among some words."""
    return {option_name(word) for word in words if word.startswith("-")}


def count_option(words: Iterable[str]) -> str | None:
    """The first of ``words`` that sets a number of ranks, nodes or CPUs."""
    return next((word for word in words if known_texts.COUNT_OPTIONS.fullmatch(word.partition("=")[0])), None)


def options_problem(entries: tuple[str, ...]) -> str:
    """What is wrong with options that are to be given to a launcher, if anything."""
    try:
        words = option_words(entries)
    except ValueError as error:
        return f"{error}. Check the quotes."
    if words and not words[0].startswith("-"):
        return f"{words[0]!r} is not an option. Start it with a dash."
    if split := next((option for option in split_options(words) if "=" in option[0] and option[1:]), None):
        return (
            f"{split[1]!r} follows the whole option {split[0]}. Inside [...] "
            f'YAML splits at commas, so quote it: "{",".join(split)}".'
        )
    if word := count_option(words):
        return (
            f"{word} sets a count of ranks, nodes or CPUs, and those come from the launch. "
            f"Remove it, and use {term('counts')}."
        )
    return ""


def option_words(entries: Iterable[str]) -> list[str]:
    """The words of some entries, each split as a shell would."""
    return [word for entry in entries for word in shlex.split(entry)]
