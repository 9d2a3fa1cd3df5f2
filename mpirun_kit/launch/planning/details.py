"""What explaining and running a plan need, beyond its command."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from mpirun_kit.launch.layout import Layout
from mpirun_kit.launch.planning.draft import Part, Witness
from mpirun_kit.launch.site import NO_SITE, Site


class Details(NamedTuple):
    why_site: str = ""
    why_launcher: str = ""
    parts: tuple[Part, ...] = ()
    why_env: Mapping[str, str] = {}
    notes: tuple[str, ...] = ()
    layout: Layout | None = None
    unset: tuple[str, ...] = ()
    clear: bool = False
    stack: int | None = None
    folder: str = ""
    obstacle: str = ""  # why it cannot be run here
    binding: str = "none"
    names_hosts: bool = False
    needs_folder: bool = False  # even if there is no file to write in it
    before: tuple[str, ...] = ()  # see Draft
    cancel: tuple[str, ...] = ()
    witness: Witness = Witness()
    movable: bool = True
    waits_for_room: bool = False
    isolate: str = ""  # why its groups have nodes of their own
    in_order: bool = True  # the ranks lie on the hosts as the layout has them
    site: Site = NO_SITE
    mismatch: str = ""  # see Draft
    nodes_asked: int | None = None
    added: tuple[str, ...] = ()  # options from the command line
    of_scheduler: bool = False  # the launcher is a scheduler's own
