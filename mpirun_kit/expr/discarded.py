"""Notices a changed copy of an expression that is thrown away, and refuses to run the original without the change.

produtil changes commands in place, so its scripts may say ``cmd.env(X=1)`` and then run ``cmd``. Under the stand-in for
produtil, the original then takes the change.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from opcode import opname
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from mpirun_kit.errors import ProgSyntaxError, warn

Expression = TypeVar("Expression", bound="Tracked")


class _Discard(NamedTuple):
    """A change that was never used. One that was kept for a while may have been an alternative, and no slip."""

    call: str
    where: str
    is_slip: bool


class Usage:
    """The one changing part of an expression. It takes no part in equality."""

    __slots__ = ("call", "changes", "discarded", "is_alias", "origin", "original", "ran")
    changes_in_place = False  # the stand-in for produtil sets it

    def __init__(self, origin: Usage | None = None, call: str = "", is_alias: bool = False) -> None:
        self.origin = origin  # until the expression, or one that is made from it, is used
        self.call = call
        self.ran = False  # since a copy was last made
        self.is_alias = is_alias  # which produtil too leaves as it is
        self.discarded: _Discard | None = origin.discarded if origin else None
        self.original: Tracked | None = None  # that is to take ``changes`` if this copy is never used
        self.changes: dict[str, Any] = {}

    def use(self) -> None:
        usage: Usage | None = self
        while usage is not None:
            origin, usage.origin, usage.original = usage.origin, None, None
            usage = origin

    def run(self) -> None:
        """Note that the expression is run, or becomes part of a launch."""
        self.use()
        self.ran = True
        self._complain()

    def _complain(self) -> None:
        if self.discarded is None:
            return
        call, where, is_slip = self.discarded
        problem = f"{where}The result of {call} was never used, so the original lacks that change."
        cure = f"Expressions are immutable: write cmd = cmd{call}."
        if is_slip:
            raise ProgSyntaxError(f"{problem} {cure}")
        self.discarded = None
        warn(f"{problem} {cure}")

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if self.origin is None or finalizing():
            return
        if self.original is not None and not self.origin.ran:
            for name, value in self.changes.items():
                object.__setattr__(self.original, name, value)
            self.origin.changes.update(self.changes)
        elif frame := sys._getframe().f_back:
            is_slip = _ends_a_statement(frame) and not self.changes_in_place and not self.origin.ran
            if is_slip or self.origin.discarded is None:
                self.origin.discarded = _Discard(self.call, f"{frame.f_code.co_filename}:{frame.f_lineno}: ", is_slip)
            if self.origin.ran:
                self.origin._complain()  # noqa: SLF001

    def __reduce__(self) -> tuple[Any, ...]:
        return Usage, ()


def _ends_a_statement(frame: FrameType) -> bool:
    """Whether Python is dropping what a call or an operator has just returned."""
    names = (opname[code] for code in frame.f_code.co_code[frame.f_lasti :: -2] if code)
    return next(names, "") == "POP_TOP" and next(names, "").startswith(("CALL", "BINARY", "COMPARE", "UNARY"))


class Tracked:
    """An expression. Its usage is no part of its public face, and stored expressions hold the field's name."""

    __slots__ = ()
    _usage: Usage


def usage_of(expression: Tracked) -> Usage:
    return expression._usage  # noqa: SLF001 (this module's own)


def derived(expression: Expression, call: str, **changes: Any) -> Expression:
    """A copy with these fields. ``call`` is how the user asked for that."""
    usage = Usage(usage_of(expression), call)
    usage_of(expression).ran = False
    if Usage.changes_in_place and not usage_of(expression).is_alias:
        usage.original, usage.changes = expression, changes
    return replace(expression, _usage=usage, **changes)  # type: ignore[type-var]
