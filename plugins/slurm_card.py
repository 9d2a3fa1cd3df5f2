"""The header of a script for ``sbatch``."""

import re

from mpirun_kit.plugin import Card, Unsupported, term

JOB_OPTIONS = (
    "--account",
    "--constraint",
    "-C",
    "--exclusive",
    "--gres",
    "--licenses",
    "--mem",
    "--mem-per-cpu",
    "--mem-per-gpu",
    "--partition",
    "-p",
    "--qos",
    "--reservation",
)
_COUNTS = r"-[NncG]|--(nodes|ntasks|cpus-per-task|gpus|gres=gpu)\b"


def lines(card: Card) -> list[str]:
    options = [f"--nodes={len(card.nodes)}", *_tasks(card)]
    if card.on_cores and not card.site_gives("--hint|--threads-per-core"):
        options.append("--threads-per-core=1")
    if gpus := max(node.gpus for node in card.nodes):
        options.append(f"--gpus-per-node={gpus}")
    if needs_memory := any(node.needs_memory for node in card.nodes):
        megabytes = max(node.megabytes for node in card.nodes)
        if not megabytes and card.exclusive is False:
            raise Unsupported(f"With {term('shared')}, every rank needs {term('memory')} if any has it.")
        options.append(f"--mem={megabytes}M" if megabytes else "--mem=0")  # which is all of it
    if card.whole_nodes and not card.site_gives("--exclusive"):
        options.append("--exclusive")
    options.append(f"--time={card.clock}")
    texts = {"--account": card.account, "--partition": card.queue, "--qos": card.qos, "--job-name": card.name}
    for option, text in texts.items():
        if text:
            options.append(f"{option}={_quoted(text)}")
    overruled = {
        "-t|--time[= ]": True,
        "--mem[= ]|--mem-per-[cg]pu": needs_memory,
        "-A|--account": card.account,
        "-p|--partition": card.queue,
        "-q|--qos": card.qos,
        "-J|--job-name": card.name,
        "--exclusive": card.exclusive is False,
    }
    return [f"#SBATCH {option}" for option in (*card.site_lines(_COUNTS, overruled), *options)]


def _tasks(card: Card) -> list[str]:
    """Slurm has one size of task. Where ranks differ, each CPU is a task."""
    first, *others = card.nodes
    if first.cpus_per_rank is None or any(node.cpus_per_rank != first.cpus_per_rank for node in others):
        return [f"--ntasks-per-node={max(node.cpus for node in card.nodes)}", "--cpus-per-task=1"]
    fullest = max(node.ranks for node in card.nodes)
    options = [f"--ntasks-per-node={fullest}", f"--cpus-per-task={first.cpus_per_rank}"]
    if all(node.ranks == fullest for node in card.nodes[:-1]):  # a total can leave only the last node short
        options.insert(0, f"--ntasks={sum(node.ranks for node in card.nodes)}")
    return options


def _quoted(text: str) -> str:
    if re.fullmatch(r"[\w@%+=:,./-]+", text):
        return text
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'
