"""What a launcher's ``render`` has collected. ``Line`` has the methods that fill it."""

from __future__ import annotations

from typing import Literal, NamedTuple

from mpirun_kit.cluster import launcher_options

Kind = Literal["default", "required", "fixed", "local", "program", "other"]


class Part(NamedTuple):
    """Some words and why they are there. A local part is a group's own option, and a program starts ranks."""

    words: tuple[str, ...]
    why: str
    kind: Kind = "other"

    @property
    def name(self) -> str:
        return "" if self.kind in ("program", "other") else launcher_options.option_name(self.words[0])


class Witness(NamedTuple):
    """Whether each rank runs under process/rank_wrapper.pl, and what the launcher needs of that."""

    wanted: bool = False
    patience: float | None = None  # seconds after a failure at which the kit ends the other ranks, if it is to
    linger: int = 0  # seconds that it waits after a failure, for a launcher that would lose the last output
    least: float = 0  # seconds that it lasts after a success, for a launcher that would miss a quicker end


class Draft:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.redirected = False  # a user's option may put ranks on other hosts than the layout does
        self.env: dict[str, tuple[str | None, str]] = {}
        self.files: dict[str, str] = {}
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.names_hosts = False
        self.mismatch = ""  # why the launcher cannot make one MPI world of the programs
        self.pins_ranks = False  # some ranks pin themselves
        self.rank_files: set[str] = set()  # the files that hold nothing but a group's own words
        self.unpinned = False  # the launcher cannot bind here
        self.subcommand: tuple[str, ...] = ()  # words between the launcher's name and its options
        self.before: tuple[str, ...] = ()  # a command that must have run once before the launch
        self.cancel: tuple[str, ...] = ()  # a command that ends the ranks, where they outlive a killed launcher
        self.witness = Witness()
        self.movable = True  # the kit may choose its nodes, cores and GPUs, to keep it apart from other work
        self.waits_for_room = False  # the scheduler holds it back while other launches have its CPUs

    @property
    def requests(self) -> object:
        """All that the launcher itself is asked for, to compare two lines by."""
        options = [part.words for part in self.parts if part.kind != "program"]
        return options, self.env, {path: text for path, text in self.files.items() if path not in self.rank_files}

    def finish(self) -> None:
        """Called once ``render`` has returned."""
