"""The options that a site file, or ``--add``, gives a launcher."""

from __future__ import annotations

import shlex

from mpirun_kit.launch.planning import flags
from mpirun_kit.terms import term


def options_problem(entries: tuple[str, ...]) -> str:
    """What is wrong with options that are to be given to a launcher, if anything."""
    try:
        words = option_words(entries)
    except ValueError as error:
        return f"{error}. Check the quotes."
    if words and not words[0].startswith("-"):
        return f"{words[0]!r} is not an option. Start it with a dash."
    if split := next((option for option in flags.split_options(words) if "=" in option[0] and option[1:]), None):
        return (
            f"{split[1]!r} follows the whole option {split[0]}. Inside [...] "
            f'YAML splits at commas, so quote it: "{",".join(split)}".'
        )
    if word := flags.count_option(words):
        return (
            f"{word} sets a count of ranks, nodes or CPUs, and those come from the launch. "
            f"Remove it, and use {term('counts')}."
        )
    return ""


def option_words(entries: tuple[str, ...] | list[str]) -> list[str]:
    return [word for entry in entries for word in shlex.split(entry)]
