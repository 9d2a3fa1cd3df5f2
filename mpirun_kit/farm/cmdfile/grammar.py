"""As much of the shell's grammar as it takes to see where a command ends, and what it leaves running."""

from __future__ import annotations

import re
from typing import NamedTuple

_PIECE = re.compile(
    r"""<<< | <<(?P<tabs>-?)[ \t]*(?:'(?P<single>[^']+)' | "(?P<double>[^"]+)" | \\?(?P<bare>[A-Za-z_!+%@.][\w!+%@.-]*))
    | '[^']*' | "(?:[^"\\]|\\.)*" | \\. | \(\(.*?\)\) | (?P<comment>(?<!\S)\#[^\n]*)""",
    re.VERBOSE | re.DOTALL,
)
_BACKGROUND = re.compile(r"(?<![&<>|;])&(?![&>])")
_AS_COMMAND = r"(?:^|[;&|({\n]|\b(?:do|then|else|exec)\s)\s*(?:\w+=\S*\s+)*(?:/\S*/)?(?:%s)(?![^\s;&|)])"
_WAITS = re.compile(_AS_COMMAND % "wait")
_DAEMON = re.compile(_AS_COMMAND % "nohup|setsid|disown")
_THEN_WAIT = "\nwait $!; status=$?; wait; exit $status"


class HereDocument(NamedTuple):
    """A here-document that a command opens."""

    end: str
    strips_tabs: bool


class Outline(NamedTuple):
    """The structure of a command. ``bare`` is the text without its comments, and with ``_`` for all that is quoted."""

    bare: str
    documents: list[HereDocument]

    @property
    def continued(self) -> bool:
        return self.bare.endswith("\\") or self.bare.rstrip().endswith(("|", "&&"))

    @property
    def ends_in_background(self) -> bool:
        bare = self.bare.rstrip()
        return bool(_BACKGROUND.match(bare, len(bare) - 1)) and not _DAEMON.search(bare)

    @property
    def abandons_work(self) -> bool:
        """Whether it starts something that nobody will wait for."""
        starts_work = _BACKGROUND.search(self.bare) or ">(" in self.bare
        return bool(starts_work) and not self.ends_in_background and not _WAITS.search(self.bare)

    @property
    def loses_a_status(self) -> bool:
        """Whether it ends in the background after it has started other work there."""
        return self.ends_in_background and len(_BACKGROUND.findall(self.bare)) > 1 and not _WAITS.search(self.bare)


def outline(text: str) -> Outline:
    documents = []

    def blank(piece: re.Match[str]) -> str:
        if end := piece["single"] or piece["double"] or piece["bare"]:
            documents.append(HereDocument(end, bool(piece["tabs"])))
        return "" if piece["comment"] else "_"

    return Outline(_PIECE.sub(blank, text), documents)


def waiting(text: str) -> str:
    """A command that ends with ``&``, made to wait for its work and to give that work's status."""
    return text + _THEN_WAIT
