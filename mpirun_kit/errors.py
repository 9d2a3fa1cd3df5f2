"""Every exception of the kit, and the user's own word for each request.

A message says what was asked, why it failed and what to try.
"""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mpirun_kit.watch.stack_tools import StackGroup

_TERMS = {
    "allranks": ("allranks=True", "--allranks"),
    "cd": (".cd()", "--cd"),
    "counts": ("*, .rpn(), .cpus() or .gpus()", "-n, --ppn, --cpus or --gpus"),
    "cpus": (".cpus()", "--cpus"),
    "directives": ("directives=", "--directive"),
    "env": (".env()", "--env"),
    "exclude": ("exclude=", "--exclude"),
    "gpus": (".gpus()", "--gpus"),
    "inherited threads": ("openmp(ranks)", "-t env"),
    "label_io": ("label_io", "--label"),
    "launcher": ("launcher=", "--launcher"),
    "memory": (".memory()", "--memory"),
    "nodes": ("nodes=", "--nodes"),
    "one thread": ("openmp(ranks, 1)", "-t 1"),
    "prepare": ("prepare=", "--prepare"),
    "qos": ("qos=", "--qos"),
    "relaunch": ("relaunch=", "--relaunch"),
    "rpn": (".rpn()", "--ppn"),
    "shared": ("exclusive=False", "--shared"),
    "site": ("site=", "--site"),
    "spares": ("spares=", "--spares"),
    "threads": ("openmp()", "-t"),
    "trust_exit": (".trust_exit()", "--trust-exit"),
    "turbo": ("turbo", "--turbo"),
}


class MpirunKitError(Exception):
    """The root of the kit's exceptions."""


class MpirunKitWarning(UserWarning):
    """Something works, but not as well as it could."""


class InvalidValue(MpirunKitError, ValueError):
    """A count, duration or other setting is out of range."""


class ProgSyntaxError(MpirunKitError):
    """An expression cannot be built as written."""


class InvalidRunArgument(ProgSyntaxError, TypeError):
    """Something that is not a command, or cannot be part of one, was given."""


class InvalidPipeline(ProgSyntaxError):
    """One side of ``|`` is not a command."""


class OverspecifiedStream(ProgSyntaxError):
    """A stream was redirected twice."""


class MultipleStdin(OverspecifiedStream):
    """Standard input was given twice."""


class MultipleStdout(OverspecifiedStream):
    """Standard output was redirected twice."""


class MultipleStderr(OverspecifiedStream):
    """Standard error was redirected twice."""


class NotValidPosixSh(ProgSyntaxError):
    """A command holds something that shell text cannot express."""


class MPIProgSyntaxError(ProgSyntaxError):
    """A set of ranks cannot be built as written."""


class ComplexProgInput(MPIProgSyntaxError):
    """A command with redirects or pipes was made an MPI rank."""


class NotSerialProg(MPIProgSyntaxError):
    """Raised when ``mpiserial()`` is given an MPI program."""


class MPIConfigError(MpirunKitError):
    """A launch cannot be made as asked."""


class MPIMixed(MPIConfigError):
    """Serial and MPI ranks were added together."""


class MPIAllRanksError(MPIConfigError):
    """Raised when ``allranks=True`` is given more than one rank."""


class MPIDisabled(MPIConfigError):
    """There is no launcher to use."""


class MPITooManyRanks(MPIConfigError):
    """The job does not fit in the allocation."""


class MPIEnvironmentInvalid(MPIConfigError):
    """A scheduler's variable or file cannot be read."""


class Unsupported(MPIConfigError):
    """The chosen launcher cannot express a request."""


class NestedLaunch(MPIConfigError):
    """A launch was asked for inside a rank of another."""


class PluginError(MpirunKitError):
    """A plugin is unknown, ambiguous or broken."""


class SiteError(MpirunKitError):
    """A site is unknown or ambiguous, or its file is wrong."""


class TableError(MpirunKitError):
    """A job table is wrong, or lacks what was asked of it."""


class ModuleError(MpirunKitError):
    """A program's environment modules cannot be loaded."""


class WrongSymlink(MpirunKitError):
    """A symbolic link does not read back as it was written."""


class Failure(NamedTuple):
    """Who failed first, and why. What is not known is None.

    ``cause`` is one of: exit status, signal, left early, MPI_Abort, out of memory, lost node, frozen node, hang, wall
    clock, missing library.
    """

    program: str | None = None
    rank: int | None = None
    host: str | None = None
    cause: str | None = None


class ExitStatusException(MpirunKitError):
    """A command ended with a status that was not accepted: its exit code, or minus a signal's number."""

    failure = Failure()
    stacks: "tuple[StackGroup, ...]" = ()  # of a launch that was stopped for a hang or at its timeout

    def __init__(self, message: str, status: int, failure: Failure | None = None) -> None:
        super().__init__(message, status)
        self.failure = failure or self.failure
        self.message = message
        self.status = self.returncode = status

    def __str__(self) -> str:
        return self.message


class CommandTimeout(ExitStatusException, TimeoutError):
    """A command or task was stopped at its time limit."""


class JobHung(ExitStatusException):
    """A watch stopped a command or task. The message shows where its ranks were."""


class FarmError(MpirunKitError):
    """A farm cannot start or go on."""


class FarmStopped(FarmError):
    """A farm was stopped with work left."""


class StateError(FarmError):
    """A state folder is in use, damaged or cannot be written."""


class StateLost(StateError, FarmStopped):
    """A farm stopped because its state folder is full, or is no longer its own."""


class TaskFailed(FarmError):
    """A task failed without an exception of its own, or nobody retrieved its failure."""


class TaskSkipped(FarmError):
    """A task did not run because one before it did not succeed."""


class ActorError(FarmError):
    """An actor is unknown, stopped or dead."""


def warn(message: str) -> None:
    """Issue a warning. Python shows each distinct one once."""
    warnings.warn_explicit(message, MpirunKitWarning, "mpirun_kit", 0, registry=_shown)


_shown: dict[str | tuple[str, type[Warning], int], int] = {}


def choices(wrong: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, and all of them."""
    import difflib

    names = sorted(known)
    near = difflib.get_close_matches(wrong.lower(), names, n=1)
    return (f"Did you mean {near[0]!r}? " if near else "") + f"Known: {', '.join(names) or 'none'}."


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
