"""Where the compiled observer is, whether it may be used, and which programs can load it."""

import os
import re
import stat
from collections.abc import Mapping

from mpirun_kit.errors import InvalidValue

PATH = os.path.join(os.path.dirname(os.path.abspath(__file__)), "libobserver.so")
SWITCH = "MPIRUN_KIT_OBSERVE"
RANK = "MPIRUN_KIT_RANK"  # rank.c describes its value
FILES = "MPIRUN_KIT_FILES"  # and files.c this one's
_LOADER = re.compile(rb"/[\w/.+-]*/ld[\w.-]*\.so[\d.]*(?=\0)")


def is_switched_on(name: str, environ: Mapping[str, str], default: bool = True) -> bool:
    value = environ.get(name, "").strip().lower()
    if value not in ("", "on", "off"):
        raise InvalidValue(f"{name}={value!r} is not understood. Use on or off.")
    return value == "on" if value else default


def why_absent(environ: Mapping[str, str], site_allows: bool) -> str:
    """Why the observer cannot be used. Nothing, if it can."""
    if not is_switched_on(SWITCH, environ, site_allows):
        return f"it is switched off by {SWITCH if environ.get(SWITCH) else 'the site'}"
    if not os.path.exists(PATH):
        return "there was no C compiler when the kit was installed; install it again with gcc on PATH"
    if re.search(r"[\s:$]", PATH):
        return f"LD_PRELOAD cannot name its path, {PATH}; install the kit in a folder with a plainer name"
    return ""


def preloaded(environ: Mapping[str, str]) -> str:
    """The value of LD_PRELOAD with the observer at its end."""
    others = environ.get("LD_PRELOAD", "")
    return others if PATH in others else f"{others}:{PATH}".removeprefix(":")


def start_of(path: str, size: int) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(size)
    except OSError:
        return b""


def loader_of(path: str) -> str | None:
    """The dynamic loader of a compiled program. Empty if it is static, and None for any other file."""
    start = start_of(path, 4096)
    if not start.startswith(b"\x7fELF"):
        return None
    return os.fsdecode(found[0]) if (found := _LOADER.search(start)) else ""


def can_observe(path: str) -> bool:
    """Whether the observer sees a program's files. It cannot if that is static, setuid or written in Go."""
    if (loader := loader_of(path)) is None:
        return True
    is_setuid = os.stat(path).st_mode & (stat.S_ISUID | stat.S_ISGID)
    return bool(loader) and not (is_setuid or would_harm(path) or b"\4\0\0\0Go\0" in start_of(path, 4096))


def would_harm(path: str) -> bool:
    """Whether a program is of another architecture, or has a C library of its own. programs.c asks this at exec."""
    if not (loader := loader_of(path)):
        return False
    ours, theirs = (start_of(each, 20) for each in (PATH, path))
    return (ours[4], ours[18:]) != (theirs[4], theirs[18:]) or not loader.startswith("/lib") or "musl" in loader
