"""What command files that were written for other runners hold."""

import os
import re
from collections.abc import Iterator

from mpirun_kit.farm.cmdfile.effects import Effects

_RANKS = re.compile(r"([0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*|[0-9]+)[ \t]+(?=\S)")
OTHER_RANKS = re.compile(r"\*[ \t]+\S")
DISBATCH = re.compile(r"#DISBATCH[ \t]+(\w+)[ \t]?(.*)", re.IGNORECASE)
THEIR_VARIABLE = re.compile(
    r"\$\{?(LAUNCHER_(?:JID|TSK_ID|NPROCS|NJOBS|PPN|NHOSTS)|DISBATCH_\w+|PARALLEL_(?:SEQ|JOBSLOT)"
    r"|SLURM_(?:PROC|LOCAL|NODE)ID|PMIX?_RANK|OMPI_COMM_WORLD_(?:LOCAL_)?RANK|ALPS_APP_PE|PALS_(?:LOCAL_)?RANKID"
    r"|FLUX_TASK_RANK|MP_CHILD|HQ_(?:TASK_ID|ENTRY))\b"
)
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


def problem(text: str, effects: Effects, known: set[str]) -> str:
    """Why a command would not do here what it does under its own runner. ``known`` are the file's own variables."""
    found = effects.outline
    names = [each.name for each in found.parameters if THEIR_VARIABLE.fullmatch(f"${each.name}")]
    if (_RUNS_QUOTED.search(found.bare) and not _SETS_RANKS.search(found.bare)) or found.functions:
        names += THEIR_VARIABLE.findall(text)
    for name in names:
        is_exported = name.startswith(("LAUNCHER", "DISBATCH")) and name in os.environ  # by the user, then
        if not is_exported and name not in known and f"{name}=" not in text:
            return f"names ${name}, which is another runner's and tells no lines apart here. Use $MPIRUN_KIT_LINE"
    if (braces := _PARALLEL.search(found.bare)) and not _TAKES_BRACES.search(found.bare):
        return (
            f"has {braces[0].strip()}, which is not replaced as GNU parallel would. "
            "Let 'parallel --dry-run' write the lines, or use $MPIRUN_KIT_LINE. If it is meant as text, quote it"
        )
    return ""
