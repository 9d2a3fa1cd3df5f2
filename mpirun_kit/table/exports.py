"""A job's numbers for a shell script, for Rocoto and for Cylc."""

import re
import shlex
from xml.sax.saxutils import escape

from mpirun_kit.errors import Unsupported
from mpirun_kit.launch import cards
from mpirun_kit.table.job import TableJob

_OF_A_JOB = ("ranks", "threads", "ppn", "nodes", "time", "queue", "qos", "account", "exclusive", "node_memory")
_OF_A_PROGRAM = ("ranks", "threads", "cpus", "gpus", "ppn", "nodes", "first_rank")
_CYLC_KEY = re.compile(r"[\w+\-:.,!/()^$ ]+")


def for_shell(job: TableJob) -> str:
    """Assignments, named as the JSON's keys are."""
    numbers = job.as_dict()
    pairs = [(key, numbers[key]) for key in _OF_A_JOB if key in numbers]
    for name, program in job.programs.items():
        if name != job.name or len(job.programs) > 1:
            stem = re.sub(r"\W|^(?=\d)", "_", name)
            pairs += [(f"{stem}_{key}", program[key]) for key in _OF_A_PROGRAM]
    taken = {*_OF_A_JOB, *dict(pairs)}
    pairs += [(f"value_{name}" if name in taken else name, value) for name, value in job.values.items()]
    lines: dict[str, str] = {}
    for name, value in pairs:
        text = "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
        if lines.setdefault(name, line := f"{name}={shlex.quote(text)}\n") != line:
            raise Unsupported(f"Two numbers of {job.name} would both be ${name}. Rename the value or the program.")
    return "".join(lines.values())


def for_rocoto(job: TableJob) -> str:
    """Elements for inside a ``<task>``. Rocoto names the job."""
    _, scheduler, card = cards.write(job.planned.details, job.wishes())
    return "".join(f"<{tag}>{escape(text)}</{tag}>\n" for tag, text in scheduler.for_rocoto(card))


def for_cylc(job: TableJob) -> str:
    """A task's section, for under ``[runtime]``. Cylc names the job, and writes its time limit."""
    if "." in job.name:
        raise Unsupported(f"Cylc cannot name a task {job.name!r}. Rename the job, without a dot.")
    _, scheduler, card = cards.write(job.planned.details, job.wishes())
    minutes, seconds = divmod(card.seconds, 60)
    parts = {"H": minutes // 60, "M": minutes % 60, "S": seconds}
    limit = "".join(f"{count}{unit}" for unit, count in parts.items() if count)
    lines = [f"[[{job.name}]]", f"    execution time limit = PT{limit}", "    [[[directives]]]"]
    seen = set()
    for key, value in scheduler.for_cylc(card):
        if key in seen or not _CYLC_KEY.fullmatch(key):
            why = "it keeps only the last of two" if key in seen else "it cannot read that name"
            raise Unsupported(f"Cylc cannot take the directive {key!r}, as {why}. Write one, as --name=value.")
        seen.add(key)
        lines.append(f"        {key} = {_cylc_value(value)}".rstrip())
    return "".join(f"{line}\n" for line in lines)


def _cylc_value(text: str) -> str:
    """Cylc has no escapes. In triple quotes it takes any text, but Jinja2 may read the file first."""
    if re.fullmatch(r"[\w@%+=:,./&|-]*", text):
        return text
    quotes = [quote * 3 for quote in "'\"" if quote * 3 not in text and not text.endswith(quote)]
    if not quotes or re.search(r"\{[{%#]", text):
        raise Unsupported(f"Cylc cannot take {text!r} as plain text. Leave out its braces or its quotes.")
    return f"{quotes[0]}{text}{quotes[0]}"
