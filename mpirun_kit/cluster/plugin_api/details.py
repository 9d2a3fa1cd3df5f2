"""The one record of a launch. A launcher fills it through ``Line``, and the plan then keeps it."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from mpirun_kit.cluster import launcher_options
from mpirun_kit.cluster.site import NO_SITE, Site
from mpirun_kit.placement.layout import Layout

Kind = Literal["default", "required", "fixed", "local", "program", "other"]


class Part(NamedTuple):
    """Some words and why they are there. A local part is a group's own option, and a program starts ranks."""

    words: tuple[str, ...]
    why: str
    kind: Kind = "other"

    @property
    def name(self) -> str:
        return "" if self.kind in ("program", "other") else launcher_options.option_name(self.words[0])


class WrapperSettings(NamedTuple):
    """Whether each rank runs under process/rank_wrapper.pl, and what the launcher needs of that."""

    wanted: bool = False
    patience: float | None = None  # seconds after a failure at which the kit ends the other ranks, if it is to
    linger: int = 0  # seconds that it waits after a failure, for a launcher that would lose the last output
    least: float = 0  # seconds that it lasts after a success, for a launcher that would miss a quicker end


@dataclass(eq=False, repr=False)
class Details:
    """All that explaining and running a launch need. A serial program has no ``layout``."""

    # What the kit has decided.
    site: Site = NO_SITE
    why_site: str = ""
    why_launcher: str = ""
    layout: Layout | None = None
    folder: str = ""  # for generated files
    needs_folder: bool = False  # even if there is no file to write in it
    clear: bool = False  # it starts from an empty environment
    binding: str = "none"
    isolate: str = ""  # why its groups have nodes of their own
    in_order: bool = True  # the ranks lie on the hosts as the layout has them
    nodes_asked: int | None = None
    added: tuple[str, ...] = ()  # options from the command line
    of_scheduler: bool = False  # the launcher is a scheduler's own
    obstacle: str = ""  # why it cannot be run here

    # What the launcher adds.
    parts: list[Part] = field(default_factory=list)
    env: dict[str, tuple[str | None, str]] = field(default_factory=dict)  # each value, or None to unset, and the reason
    files: dict[str, str] = field(default_factory=dict)
    rank_files: set[str] = field(default_factory=set)  # those that hold nothing but a group's own words
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    subcommand: tuple[str, ...] = ()  # words between the launcher's name and its options
    before: tuple[str, ...] = ()  # a command that must have run once before the launch
    cancel: tuple[str, ...] = ()  # a command that ends the ranks, where they outlive a killed launcher
    wrapper: WrapperSettings = field(default_factory=WrapperSettings)
    names_hosts: bool = False
    mismatch: str = ""  # why the launcher cannot make one MPI world of the programs
    pins_ranks: bool = False  # some ranks pin themselves
    unpinned: bool = False  # the launcher cannot bind here
    movable: bool = True  # the kit may choose its nodes, cores and GPUs, to keep it apart from other work
    waits_for_room: bool = False  # the scheduler holds it back while other launches have its CPUs

    @property
    def stack(self) -> int | None:
        return self.site.stack_bytes

    @property
    def unset(self) -> list[str]:
        return [name for name, (value, _) in self.env.items() if value is None]

    def __reduce__(self) -> tuple[Any, ...]:
        """A ``Line`` is pickled without its request."""
        return Details, (), {each.name: getattr(self, each.name) for each in fields(Details)}

    @property
    def requests(self) -> object:
        """All that the launcher itself is asked for, to compare two lines by."""
        options = [part.words for part in self.parts if part.kind != "program"]
        return options, self.env, {path: text for path, text in self.files.items() if path not in self.rank_files}

    def finish(self) -> None:
        """Called once ``render`` has returned."""
