"""Slurm's and PBS's cards in the forms from which Rocoto and Cylc write their own headers.

Each function takes the card, and the lines that its scheduler's plugin writes for it.
"""

import re
from collections.abc import Mapping

from mpirun_kit.plugin import Card, Unsupported

Pairs = list[tuple[str, str]]


def _options(lines: list[str], left_out: tuple[str, ...]) -> list[str]:
    options = (line.partition(" ")[2] for line in lines)
    return [option for option in options if not option.startswith(left_out)]


def _value(lines: list[str], option: str) -> str:
    return next(line.partition(option)[2] for line in reversed(lines) if line.partition(" ")[2].startswith(option))


def _words(texts: Mapping[str, str | None]) -> Pairs:
    """Rocoto and Cylc put each in a header as it is, where sbatch and qsub read quotes and backslashes alike."""

    def word(text: str) -> str:
        if not re.search(r"""[\s"'\\#]""", text):
            return text
        quote = next((quote for quote in "\"'" if quote not in text and "\\" not in text), "")
        return f"{quote}{text}{quote}" if quote else re.sub(r"""[\s"'\\#]""", r"\\\g<0>", text)

    return [(key, word(text)) for key, text in texts.items() if text]


def _replaced(texts: Mapping[str, str | None]) -> tuple[str, ...]:
    """The starts of the lines that these take the place of. Where one is None, a directive may give it."""
    return tuple(option for option, text in texts.items() if text)


def _slurm_texts(card: Card) -> dict[str, str | None]:
    return {"--account=": card.account, "--qos=": card.qos, "--partition=": card.queue}


def rocoto_for_slurm(card: Card, lines: list[str]) -> Pairs:
    """Rocoto's queue is Slurm's quality of service. It passes no tpp on, so ``--cpus-per-task`` is native too."""
    if card.queue and ":" in card.queue:
        raise Unsupported(f"Rocoto would read the partition {card.queue!r} as several. Give it as a directive.")
    nodes = f"{len(card.nodes)}:ppn={_value(lines, '--ntasks-per-node=')}:tpp={_value(lines, '--cpus-per-task=')}"
    pairs = _words({"account": card.account, "queue": card.qos, "partition": card.queue})
    pairs += [("nodes", nodes), ("walltime", card.clock)]
    left_out = ("--nodes=", "--ntasks-per-node=", "--time=", *_replaced(_slurm_texts(card)))
    if card.nodes[0].megabytes and not card.nodes[0].all_memory:  # Rocoto drops a memory of 0
        pairs.append(("memory", _value(lines, "--mem=")))
        left_out += ("--mem=",)
    return pairs + [("native", option) for option in _options(lines, left_out)]


def rocoto_for_pbs(card: Card, lines: list[str]) -> Pairs:
    """Rocoto gives every chunk the same CPUs and memory."""
    if any(node.gpus for node in card.nodes):
        raise Unsupported("Rocoto's header for PBS has no place for GPUs. Submit the job with 'mpirun-kit card'.")
    chunks = re.findall(r"(\d+):ncpus=(\d+):mpiprocs=(\d+):ompthreads=(\d+)", _value(lines, "-l select="))
    pairs = _words({"account": card.account, "queue": card.queue})
    pairs.append(("nodes", "+".join(f"{count}:ppn={ranks}:tpp={threads}" for count, _, ranks, threads in chunks)))
    pairs += [("nodesize", str(max(int(cpus) for _, cpus, _, _ in chunks))), ("walltime", card.clock)]
    if megabytes := max(node.megabytes for node in card.nodes):
        pairs.append(("memory", f"{megabytes}MB"))
    left_out = ("-l select=", "-l walltime=", *_replaced({"-A ": card.account, "-q ": card.queue}))
    return pairs + [("native", option) for option in _options(lines, left_out)]


def cylc_for_slurm(card: Card, lines: list[str]) -> Pairs:
    """Cylc writes ``key=value``, or a key alone."""
    pairs = []
    for option in _options(lines, ("--time=", *_replaced(_slurm_texts(card)))):
        long_form = re.fullmatch(r"(--[\w-]+)\s+(?!-)(.*)", option)
        key, _, value = option.partition("=")
        pairs.append((long_form[1], long_form[2]) if long_form else (key, value))
    return pairs + _words({option.rstrip("="): text for option, text in _slurm_texts(card).items()})


def cylc_for_pbs(card: Card, lines: list[str]) -> Pairs:
    """Cylc joins a key to its value with ``=`` if the key has a space, and otherwise with a space."""
    texts = {"-A ": card.account, "-q ": card.queue}
    pairs = []
    for option in _options(lines, ("-l walltime=", *_replaced(texts))):
        if named := re.fullmatch(r"(-[lW])\s*([\w.-]+)=(.+)", option):
            pairs.append((f"{named[1]} {named[2]}", named[3]))
        else:
            key, _, value = option.partition(" ")
            pairs.append((key, value.strip()))
    return pairs + _words({option.rstrip(): text for option, text in texts.items()})
