"""As much of the shell's grammar as a command file needs, and what other runners' files hold."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from mpirun_kit.units import brief

_PIECE = re.compile(
    r"""<<< | <<(?P<tabs>-?)[ \t]*(?:'(?P<single>[^']+)' | "(?P<double>[^"]+)" | \\?(?P<bare>[A-Za-z_!+%@.][\w!+%@.-]*))
    | '[^']*' | "(?:[^"\\]|\\.)*" | \\. | \(\(.*?\)\) | (?P<comment>(?<!\S)\#[^\n]*)""",
    re.VERBOSE | re.DOTALL,
)
_BACKGROUND = re.compile(r"(?<![&<>|;])&(?![&>])")
_AS_COMMAND = r"(?:^|[;&|({\n]|\b(?:do|then|else|exec)\s)\s*(?:\w+=\S*\s+)*(?:/\S*/)?(?:%s)(?![^\s;&|)])"
_WAITS = re.compile(_AS_COMMAND % "wait")
_DAEMON = re.compile(_AS_COMMAND % "nohup|setsid|disown")
_THEN_WAIT = "\nwait $!; status=$?; wait; exit $status"


class HereDocument(NamedTuple):
    """A here-document that a command opens."""

    end: str
    strips_tabs: bool


class Outline(NamedTuple):
    """The structure of a command. ``bare`` is the text without its comments, and with ``_`` for all that is quoted."""

    bare: str
    documents: list[HereDocument]

    @property
    def continued(self) -> bool:
        return self.bare.endswith("\\") or self.bare.rstrip().endswith(("|", "&&"))

    @property
    def ends_in_background(self) -> bool:
        bare = self.bare.rstrip()
        return bool(_BACKGROUND.match(bare, len(bare) - 1)) and not _DAEMON.search(bare)

    @property
    def abandons_work(self) -> bool:
        """Whether it starts something that nobody will wait for."""
        starts_work = _BACKGROUND.search(self.bare) or ">(" in self.bare
        return bool(starts_work) and not self.ends_in_background and not _WAITS.search(self.bare)

    @property
    def loses_a_status(self) -> bool:
        """Whether it ends in the background after it has started other work there."""
        return self.ends_in_background and len(_BACKGROUND.findall(self.bare)) > 1 and not _WAITS.search(self.bare)


def outline(text: str) -> Outline:
    documents = []

    def blank(piece: re.Match[str]) -> str:
        if end := piece["single"] or piece["double"] or piece["bare"]:
            documents.append(HereDocument(end, bool(piece["tabs"])))
        return "" if piece["comment"] else "_"

    return Outline(_PIECE.sub(blank, text), documents)


def waiting(text: str) -> str:
    """A command that ends with ``&``, made to wait for its work and to give that work's status."""
    return text + _THEN_WAIT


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
        yield ("block", "a block starts here, but each line is run by itself. Put it on one line, or in a script.")
