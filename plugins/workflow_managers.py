"""Slurm's and PBS's cards in the forms from which Rocoto and Cylc write their own headers.

Each function is a method of its scheduler's plugin, and starts from the lines that this writes for the card.
"""

import itertools
import math
import re
import warnings
from collections.abc import Mapping, Sequence

from mpirun_kit.plugin import Card, NodeUse, Scheduler, Unsupported

Pairs = list[tuple[str, str]]


def _options(lines: Sequence[str], left_out: Sequence[str], texts: Mapping[str, str | None]) -> list[str]:
    """The lines' options, but for those that start as ``left_out`` or a given text. A directive may give any other."""
    starts = (*left_out, *(option for option, text in texts.items() if text))
    return [option for line in lines if not (option := line.partition(" ")[2]).startswith(starts)]


def _value(lines: Sequence[str], option: str) -> str:
    return next(line.partition(option)[2] for line in reversed(lines) if line.partition(" ")[2].startswith(option))


def _words(texts: Mapping[str, str | None]) -> Pairs:
    """Quote texts. Rocoto and Cylc put each in a header as it is, where sbatch and qsub read quotes alike."""

    def word(text: str) -> str:
        if not re.search(r"""[\s"'\\#]""", text):
            return text
        quote = next((quote for quote in "\"'" if quote not in text and "\\" not in text), "")
        return f"{quote}{text}{quote}" if quote else re.sub(r"""[\s"'\\#]""", r"\\\g<0>", text)

    return [(key, word(text)) for key, text in texts.items() if text]


def _slurm_texts(card: Card) -> dict[str, str | None]:
    return {"--account=": card.account, "--qos=": card.qos, "--partition=": card.queue}


def rocoto_for_slurm(scheduler: Scheduler, card: Card) -> Pairs:
    """A Rocoto task's elements.

    Rocoto's queue is Slurm's quality of service. ``--cpus-per-task`` is native too, for a Rocoto that drops tpp.
    """
    lines = scheduler.card(card)
    if card.queue and ":" in card.queue:
        raise Unsupported(f"Rocoto would read the partition {card.queue!r} as several. Give it as a directive.")
    nodes = f"{len(card.nodes)}:ppn={_value(lines, '--ntasks-per-node=')}:tpp={_value(lines, '--cpus-per-task=')}"
    pairs = _words({"account": card.account, "queue": card.qos, "partition": card.queue})
    pairs += [("nodes", nodes), ("walltime", card.clock)]
    left_out = ["--nodes=", "--ntasks-per-node=", "--time="]
    if card.nodes[0].megabytes and not card.nodes[0].all_memory:  # Rocoto drops a memory of 0
        pairs.append(("memory", _value(lines, "--mem=")))
        left_out.append("--mem=")
    return pairs + [("native", option) for option in _options(lines, left_out, _slurm_texts(card))]


def rocoto_for_pbs(scheduler: Scheduler, card: Card) -> Pairs:
    """A Rocoto task's elements. Each chunk gets ppn times tpp CPUs, tpp as its ompthreads, and the same memory."""
    lines = scheduler.card(card)
    if any(node.gpus for node in card.nodes):
        raise Unsupported("Rocoto's header for PBS has no place for GPUs. Submit the job with 'mpirun-kit card'.")
    select = re.findall(r"(\d+):ncpus=(\d+):mpiprocs=\d+:ompthreads=(\d+)", _value(lines, "-l select="))
    on_card = [int(cpus) for count, cpus, _ in select for _ in range(int(count))]
    chunks = [(node.ranks, _tpp(node, cpus)) for node, cpus in zip(card.nodes, on_card, strict=True)]
    if (tpp := chunks[0][1]) != (threads := int(select[0][2])):
        warnings.warn(
            f"Rocoto needs tpp={tpp} to ask for the job's CPUs, so PBS will set OMP_NUM_THREADS={tpp}. Launches with "
            f"--job keep the table's threads. For other commands, set it to {threads} in an <envar>.",
            stacklevel=1,
        )
    nodes = (f"{len(list(alike))}:ppn={ranks}:tpp={each}" for (ranks, each), alike in itertools.groupby(chunks))
    pairs = _words({"account": card.account, "queue": card.queue})
    pairs += [("nodes", "+".join(nodes)), ("walltime", card.clock)]
    if megabytes := max(node.megabytes for node in card.nodes):
        pairs.append(("memory", f"{megabytes}MB"))
    natives = _options(lines, ["-l select=", "-l walltime="], {"-A ": card.account, "-q ": card.queue})
    return pairs + [("native", option) for option in natives]


def _tpp(node: NodeUse, on_card: int) -> int:
    """Each rank's share of the card's CPUs, and no fewer than the ranks need together."""
    tpp = max(on_card // node.ranks, math.ceil(node.cpus / node.ranks))
    if node.ranks * tpp > (most := max(on_card, node.cores or 0)):
        raise Unsupported(
            f"Rocoto asks PBS for the same CPUs for each rank of a node. One node has {node.ranks} ranks that need "
            f"{node.cpus} CPUs, and {tpp} for each would be more than its {most}. "
            "Give each program a 'ppn', or submit the job with 'mpirun-kit card'."
        )
    return tpp


def cylc_for_slurm(scheduler: Scheduler, card: Card) -> Pairs:
    """A Cylc task's directives, which it writes as ``key=value`` or as a key alone."""
    pairs = []
    for option in _options(scheduler.card(card), ["--time="], _slurm_texts(card)):
        long_form = re.fullmatch(r"(--[\w-]+)\s+(?!-)(.*)", option)
        key, _, value = option.partition("=")
        pairs.append((long_form[1], long_form[2]) if long_form else (key, value))
    return pairs + _words({option.rstrip("="): text for option, text in _slurm_texts(card).items()})


def cylc_for_pbs(scheduler: Scheduler, card: Card) -> Pairs:
    """A Cylc task's directives. It joins a key and its value with ``=`` if the key has a space, or with a space."""
    texts = {"-A ": card.account, "-q ": card.queue}
    pairs = []
    for option in _options(scheduler.card(card), ["-l walltime="], texts):
        if named := re.fullmatch(r"(-[lW])\s*([\w.-]+)=(.+)", option):
            pairs.append((f"{named[1]} {named[2]}", named[3]))
        else:
            key, _, value = option.partition(" ")
            pairs.append((key, value.strip()))
    return pairs + _words({option.rstrip(): text for option, text in texts.items()})
