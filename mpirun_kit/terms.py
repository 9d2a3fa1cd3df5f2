"""How a message names a request: as Python writes it, or as the command line does."""

import contextlib
from collections.abc import Iterator

_TERMS = {
    "allranks": ("allranks=True", "--allranks"),
    "cd": (".cd()", "--cd"),
    "counts": ("*, .rpn(), .cpus() or .gpus()", "-n, --ppn, --cpus or --gpus"),
    "cpus": (".cpus()", "--cpus"),
    "directives": ("directives=", "--directive"),
    "env": (".env()", "--env"),
    "gpus": (".gpus()", "--gpus"),
    "inherited threads": ("openmp(ranks)", "-t env"),
    "label_io": ("label_io", "--label"),
    "launcher": ("launcher=", "--launcher"),
    "memory": (".memory()", "--memory"),
    "nodes": ("nodes=", "--nodes"),
    "one thread": ("openmp(ranks, 1)", "-t 1"),
    "qos": ("qos=", "--qos"),
    "rpn": (".rpn()", "--ppn"),
    "shared": ("exclusive=False", "--shared"),
    "site": ("site=", "--site"),
    "slots": ("slots=", "--slots"),
    "threads": ("openmp()", "-t"),
    "trust_exit": (".trust_exit()", "--trust-exit"),
    "turbo": ("turbo", "--turbo"),
}
_on_command_line = False


def term(request: str) -> str:
    """The user's own word for a request, such as ``.rpn()`` or ``--ppn`` for "rpn"."""
    return _TERMS.get(request, (request, request))[_on_command_line]


def is_on_command_line() -> bool:
    return _on_command_line


@contextlib.contextmanager
def on_command_line() -> Iterator[None]:
    global _on_command_line
    _on_command_line = True
    try:
        yield
    finally:
        _on_command_line = False
