"""Warns when a changed copy of an expression is thrown away and the original is run.

produtil changes commands in place, so its scripts may say ``cmd.env(X=1)`` and then run ``cmd``.
"""

from __future__ import annotations

import sys
from typing import Any

from mpirun_kit.errors import warn


class Usage:
    """The one changing part of an expression. It takes no part in equality."""

    __slots__ = ("call", "discarded", "origin", "ran")

    def __init__(self, origin: Usage | None = None, call: str = "") -> None:
        self.origin, self.call = origin, call
        self.ran = False
        self.discarded: tuple[str, str] | None = None  # the call, and where it was made

    def derive(self, call: str) -> Usage:
        """The usage of a copy that ``call`` makes."""
        self.use()
        self.ran = False
        copy = Usage(self, call)
        copy.discarded = self.discarded
        return copy

    def use(self) -> None:
        self.origin = None

    def run(self) -> None:
        """Note that the expression is run, or becomes part of a launch."""
        self.use()
        self.ran = True
        self._complain()

    def discard(self, call: str, where: str) -> None:
        """Note that the copy which ``call`` made was never used."""
        self.discarded = call, where
        self._complain()

    def _complain(self) -> None:
        if self.ran and self.discarded:
            (call, where), self.discarded = self.discarded, None
            warn(
                f"{where}The result of {call} was never used, and the original was run without it. "
                f"Expressions are immutable: write cmd = cmd{call}."
            )

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if self.origin is not None and not finalizing():
            frame = sys._getframe().f_back
            self.origin.discard(self.call, f"{frame.f_code.co_filename}:{frame.f_lineno}: " if frame else "")

    def __reduce__(self) -> tuple[Any, ...]:
        return Usage, ()


class Tracked:
    """An expression. Its usage is no part of its public face, and stored expressions hold the field's name."""

    __slots__ = ()
    _usage: Usage


def usage_of(expression: Tracked) -> Usage:
    return expression._usage  # noqa: SLF001 (this module's own)
