"""What a launcher's ``render`` has collected. ``Line`` has the methods that fill it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from mpirun_kit.launch.planning import flags

Kind = Literal["default", "required", "fixed", "local", "other"]


@dataclass(frozen=True, slots=True)
class Part:
    """Some words and why they are there. A local part is a group's own option."""

    words: tuple[str, ...]
    why: str
    kind: Kind = "other"

    @property
    def name(self) -> str:
        return "" if self.kind == "other" else flags.option_name(self.words[0])


class Draft:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.env: dict[str, tuple[str | None, str]] = {}
        self.files: dict[str, str] = {}
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.names_hosts = False
        self.unpinned = False  # the launcher cannot bind here
        self.subcommand: tuple[str, ...] = ()  # words between the launcher's name and its options
        self.before: tuple[str, ...] = ()  # a command that must have run once before the launch
        self.cancel: tuple[str, ...] = ()  # a command that ends the ranks, where they outlive a killed launcher

    def finish(self) -> None:
        """Called once ``render`` has returned."""
