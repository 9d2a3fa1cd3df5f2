"""The files of an MPI task that the observer cannot see from inside its ranks. Pure."""

import os.path
from collections.abc import Iterator
from typing import NamedTuple

from mpirun_kit.expr.commands import Redirect, Runner
from mpirun_kit.expr.ranks import distinct
from mpirun_kit.farm.observing.accesses import APPENDS, UPDATES, WRITES

_MOST_WORDS = 64  # of each command


class TaskCommand(NamedTuple):
    """``is_watched``: it is a rank that loads the observer, if its program can."""

    words: tuple[str, ...]
    folder: str
    environ: tuple[tuple[str, str], ...]
    is_watched: bool


def commands_of(runner: Runner, cwd: str) -> Iterator[TaskCommand]:
    for stage in runner.stages:
        folder = os.path.join(cwd, stage.cwd or ".")
        if stage.job is None:
            yield TaskCommand((*stage.prefix_words, *stage.argv), folder, stage.environ, False)
        for rank in distinct(stage.job.ranks) if stage.job else ():
            environ, own = (*stage.environ, *rank.environ), os.path.join(folder, rank.cwd or ".")
            yield TaskCommand((*rank.prefix_words, *rank.argv), own, environ, not rank.trusts_exit)


def named_by(runner: Runner, cwd: str) -> Iterator[tuple[str, str]]:
    """Its redirects, which the caller's process opens, and whatever its words may name."""
    for stream in (runner.stdin, runner.stdout, *(stage.stderr for stage in runner.stages)):
        if isinstance(stream, Redirect) and isinstance(stream.target, str):
            act = UPDATES if stream is runner.stdin else APPENDS if stream.append else WRITES
            yield act, os.path.join(cwd, stream.target)
    for command in commands_of(runner, cwd):
        yield from ((UPDATES, os.path.join(command.folder, word)) for word in command.words[:_MOST_WORDS] if word)
