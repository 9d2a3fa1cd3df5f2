"""What command files that were written for other runners hold."""

import os
import re
from collections.abc import Iterator

from mpirun_kit.farm.cmdfile.parsing import Parsed

_RANKS = re.compile(r"([0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*|[0-9]+)[ \t]+(?=\S)")
OTHER_RANKS = re.compile(r"\*[ \t]+\S")
DISBATCH = re.compile(r"#DISBATCH[ \t]+(\w+)[ \t]?(.*)", re.IGNORECASE)
SWARM = re.compile(r"#SWARM\s")
_THEIRS = (
    r"LAUNCHER_(?:JID|TSK_ID|NPROCS|NJOBS|PPN|NHOSTS)|DISBATCH_\w+|PARALLEL_(?:SEQ|JOBSLOT)|SWARM_PROC_ID"
    r"|SLURM_(?:PROC|LOCAL|NODE)ID|PMIX?_RANK|OMPI_COMM_WORLD_(?:LOCAL_)?RANK|ALPS_APP_PE|PALS_(?:LOCAL_)?RANKID"
    r"|FLUX_TASK_RANK|MP_CHILD|HQ_(?:TASK_ID|ENTRY)"
)
NOTABLE_VARIABLE = re.compile(f"{_THEIRS}|BASH_SOURCE|PIPESTATUS|RANDOM|SECONDS")
_THEIR_VARIABLE = re.compile(rf"\$\{{?({_THEIRS})\b")
_NOT_BARE = re.compile(r"""(?s)'[^']*'|"(?:[^"\\]|\\.)*"|\\.|\$\{[^}]*\}|\s#[^\n]*|<<.*""")
_PARALLEL = re.compile(r"\{(?:[#%]|[1-9]?(?:\.|/[/.]?|))\}|\s::::?\s")
_TAKES_BRACES = re.compile(r"\b(?:parallel|xargs|find|fd|sem)\b")
_SETS_RANKS = re.compile(r"\b(?:srun|mpiexec|mpirun|aprun|flux|parallel|mpiserial|hq)\b")
_RUNS_QUOTED = re.compile(r"sh +-\w*c\b|\beval\b")


def ranks_of(text: str) -> tuple[list[range], str]:
    """The ranks in front of a line, as ``srun --multi-prog`` takes them, and the rest of it."""
    if not (match := _RANKS.match(text)):
        return [], text
    bounds = (part.partition("-") for part in match[1].split(","))
    return [range(int(first[:18]), int((last or first)[:18]) + 1) for first, _, last in bounds], text[match.end() :]


def for_each_rank(ranks: list[range], text: str) -> Iterator[str]:
    for offset, rank in enumerate(rank for part in ranks for rank in part):
        yield text.replace("%t", str(rank)).replace("%o", str(offset))


def dialect_problem(text: str, line: Parsed, known: set[str]) -> str:
    """Why a command would not do here what it does under its own runner. ``known`` are the file's own variables."""
    bare = _NOT_BARE.sub("_", text)
    names = [name for name in sorted(line.needs) if _THEIR_VARIABLE.fullmatch(f"${name}")]
    if _RUNS_QUOTED.search(bare) and not _SETS_RANKS.search(bare):
        names += _THEIR_VARIABLE.findall(text)
    for name in names:
        is_exported = name.startswith(("LAUNCHER", "DISBATCH")) and name in os.environ  # by the user, then
        if not is_exported and name not in known and f"{name}=" not in text:
            return f"names ${name}, which is another runner's and tells no lines apart here. Use $MPIRUN_KIT_LINE"
    if (braces := _PARALLEL.search(bare)) and not _TAKES_BRACES.search(bare):
        return (
            f"has {braces[0].strip()}, which is not replaced as GNU parallel would. "
            "Let 'parallel --dry-run' write the lines, or use $MPIRUN_KIT_LINE. If it is meant as text, quote it"
        )
    if any(each.name in ("setenv", "foreach") or each.words[:3:2] == ("set", "=") for each in line.commands):
        return "is written for csh, but lines run in bash. Put it in a script with #!/bin/csh, or write it for bash"
    return ""
