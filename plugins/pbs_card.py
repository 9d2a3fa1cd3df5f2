"""The header of a script for ``qsub``."""

import itertools
import re

from mpirun_kit.plugin import Card, NodeUse, Unsupported, term

_COUNTS = r"-l\s*(\S+,)?(select|nodes|ncpus|mpiprocs)="


def lines(card: Card) -> list[str]:
    chunks = (_chunk(node, card.whole_nodes) for node in card.nodes)
    select = "+".join(f"{len(list(alike))}:{chunk}" for chunk, alike in itertools.groupby(chunks))
    options = [f"-l select={select}"]
    if card.qos:
        raise Unsupported(f"PBS has no quality of service for {term('qos')} to name. Give a queue.")
    if card.exclusive is not None or not card.site_gives(r"-l\s*(\S+,)?place="):
        options += _placement(card)
    options.append(f"-l walltime={card.clock}")
    if card.name and not re.fullmatch(r"[\w+.-]{1,236}", card.name, re.ASCII):
        raise Unsupported(f"PBS cannot name a job {card.name!r}. Use up to 236 letters, digits and _+.-")
    for option, text in (("-A", card.account), ("-q", card.queue), ("-N", card.name)):
        if text:
            options.append(f"{option} {_escaped(text)}")
    overruled = {
        r"-l\s*walltime=(?!.*,)": True,
        r"-l\s*place=(?!.*,)": card.exclusive is not None,
        "-A": card.account,
        "-q": card.queue,
        "-N": card.name,
    }
    return [f"#PBS {option}" for option in (*card.site_lines(_COUNTS, overruled), *options)]


def _placement(card: Card) -> list[str]:
    if card.whole_nodes:  # where cgroups confine jobs, plain excl does not bring the node's memory
        return ["-l place=scatter:exclhost"]
    return ["-l place=scatter:shared"] if card.exclusive is False else []


def _chunk(node: NodeUse, whole: bool) -> str:
    """A whole node's cores are all asked for, since a centre may confine a job to its ncpus."""
    cpus = max(node.cpus, node.cores or 0) if whole else node.cpus
    text = f"ncpus={cpus}:mpiprocs={node.ranks}:ompthreads={min(node.threads, node.cpus // node.ranks)}"
    if node.gpus:
        text += f":ngpus={node.gpus}"
    if node.megabytes:
        text += f":mem={node.megabytes}mb"
    return text


def _escaped(text: str) -> str:
    return re.sub(r"[^\w@%+=:,./-]", r"\\\g<0>", text)
