"""What other runners' command files hold. Each thing is honoured, or named."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from mpirun_kit.units import brief

_RANKS = re.compile(r"([0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*|[0-9]+)[ \t]+(?=\S)")
OTHER_RANKS = re.compile(r"\*[ \t]+\S")
DISBATCH = re.compile(r"#DISBATCH[ \t]+(\w+)[ \t]?(.*)", re.IGNORECASE)
_THEIR_VARIABLE = re.compile(
    r"\$\{?(LAUNCHER_(?:JID|TSK_ID|NPROCS|NJOBS|PPN|NHOSTS)|DISBATCH_\w+|PARALLEL_(?:SEQ|JOBSLOT)"
    r"|SLURM_(?:PROC|LOCAL)ID|PMIX?_RANK|OMPI_COMM_WORLD_RANK|ALPS_APP_PE|PALS_RANKID|MP_CHILD)\b"
)
_PARALLEL = re.compile(r"(?<!\$)\{(?:[#%]|[1-9]?(?:\.|/[/.]?|))\}|\s::::?\s")
_TAKES_BRACES = re.compile(r"\b(?:parallel|xargs|find|fd|sem)\b")
_OPENS_BLOCK = re.compile(r"(?:(?:^|;)\s*(?:do|then|else)|(?:^|[\s)])\{|^case\s.*\sin)\s*$")
_WORD = r"""(?:[^\s;&|<>`('"]|'[^']*'|"[^"]*"|`[^`]*`|(?<=\$)\([^()]*\))"""
_SETS_UP = re.compile(
    rf"(?:(?:cd|pushd|export|set|unset|module|ulimit|umask|source|\.)[ \t](?:[ \t]|{_WORD})*"
    rf"|[A-Za-z_]\w*={_WORD}*[ \t]*)(?:\|\|[ \t]*exit[ \t\d$?]*)?$"
)
_NOT_SIMPLE = re.compile(r"[$\\&|<{(]|:::|(?:do|then|else|in)$")
_QUOTE = re.compile("['\"]")
_MAY_NEST_QUOTES = re.compile(r"\$[({']|`")


def needs_a_look(text: str) -> bool:
    """Any other line is simply a command."""
    return bool(_NOT_SIMPLE.search(text) or text.count("'") % 2 or text.count('"') % 2)


def ranks_of(text: str) -> tuple[list[range], str]:
    """The ranks in front of a line, as ``srun --multi-prog`` takes them, and the rest of it."""
    if not (match := _RANKS.match(text)):
        return [], text
    bounds = (part.partition("-") for part in match[1].split(","))
    return [range(int(first[:18]), int((last or first)[:18]) + 1) for first, _, last in bounds], text[match.end() :]


def for_each_rank(ranks: list[range], text: str) -> Iterator[str]:
    for offset, rank in enumerate(rank for part in ranks for rank in part):
        yield text.replace("%t", str(rank)).replace("%o", str(offset))


def only_sets_up(text: str) -> str:
    if not _SETS_UP.match(text):
        return ""
    return (
        f"{brief(text, 80)} has no effect on other lines, since each has a shell of its own. "
        "Put it in front of the lines that need it, or in the job's script."
    )


def cautions(text: str, bare: str) -> Iterator[tuple[str, str]]:
    """Each with a name for its kind. ``bare`` is the text without what is quoted."""
    name = found[1] if (found := _THEIR_VARIABLE.search(text)) else ""
    exported = name.startswith(("LAUNCHER", "DISBATCH")) and name in os.environ  # by the user, then
    if name and f"{name}=" not in text and not exported:
        yield name, f"${name} is another runner's, and tells no lines apart here. Use $MPIRUN_KIT_LINE."
    if (found := _PARALLEL.search(bare)) and not _TAKES_BRACES.search(bare):
        yield (
            "parallel",
            (
                f"{found[0].strip()} is not replaced as GNU parallel would. "
                "Let 'parallel --dry-run' write the lines, or use $MPIRUN_KIT_LINE."
            ),
        )
    if (found := _QUOTE.search(bare)) and not _MAY_NEST_QUOTES.search(text):
        yield "quote", f"a {found[0]} is not closed, and each line is run by itself. Close it, or use a script."
    if _OPENS_BLOCK.search(bare):
        yield (
            "block",
            "a block starts here, but each line is run by itself. Put it on one line, or in a script.",
        )
