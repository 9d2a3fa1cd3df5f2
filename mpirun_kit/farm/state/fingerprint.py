"""All that the kit can see a result depend on, and the one comparison of two such records. Pure."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from mpirun_kit.farm.state.records import Stamp, Stamps

INCOMPARABLE = "?"  # in place of a digest of something that cannot be described
_TIME_UNITS = (10**9, 10**6, 10**3, 100)  # nanoseconds, to which file systems and archives round times
_FOLDER = 5  # fields of a folder's stamp


class Basis:
    """The parts of a fingerprint that many tasks share: a digest or a stamp, under each part's name.

    A name reads well in a sentence, as "the module physics" does. ``id`` is its number in the journal.
    """

    __slots__ = ("id", "parts")

    def __init__(self, parts: Mapping[str, Stamp]) -> None:
        self.parts = parts
        self.id = 0


CODE = "its code"
VOUCHED = "the code that its key vouches for"  # which makes no difference
DIRECTORY = "its directory"
VARIABLE, FUNCTION, FOUND = "the variable ", "the function ", "the search for "  # how the names of those parts start
SHARED = "the shared data or setup"


class Fingerprint(NamedTuple):
    """What a result depends on. ``own`` has digests of the arguments and of the tasks before it, around a colon."""

    basis: Mapping[str, Stamp]
    own: str = ""
    inputs: Stamps | None = None
    outputs: Stamps | None = None


def difference(old: Fingerprint, new: Fingerprint, is_excused: Callable[[str, bool], bool] = lambda *_: False) -> str:
    """Why a result that was made under ``old`` does not hold under ``new``. Nothing, if it does.

    ``is_excused`` is asked of each file that differs, and is told whether that is an input.
    """
    if INCOMPARABLE in new.own or (INCOMPARABLE,) in new.basis.values():
        return "its code or arguments hold something that cannot be compared between runs"
    for name, now in new.basis.items():
        # A part that only one side has came with a change to another, or is a program that was not there.
        if name in old.basis and name != VOUCHED and not _same_part(name, old.basis[name], now):
            return f"{name} changed"
    if old.own != new.own:
        same_arguments = old.own.partition(":")[0] == new.own.partition(":")[0]
        return "the tasks before it are not the same" if same_arguments else "its arguments changed"
    before, inputs = old.inputs or {}, new.inputs or {}
    for name in inputs:
        if not same_file(before.get(name), inputs.get(name)) and not is_excused(name, True):
            return f"its input {name} changed"
    left, outputs = old.outputs or {}, new.outputs or {}
    folders = tuple(f"{name}/" for name, stamp in outputs.items() if len(stamp) == _FOLDER)
    for name, stamp in {**outputs, **left}.items():
        if name not in outputs and not name.startswith(folders):  # it is no longer declared
            continue
        if stamp == () and name in left and not outputs.get(name):  # it was kept without
            continue
        if not outputs.get(name) and not is_excused(name, False):
            return f"its output {name} is missing"
        if len(stamp) != _FOLDER and not same_file(stamp, outputs.get(name)) and not is_excused(name, False):
            return f"its output {name} has changed since"
    return ""


def _same_part(name: str, old: Stamp, new: Stamp) -> bool:
    if name.startswith(DIRECTORY):  # its path, and its path from the state folder, which a move of the whole case keeps
        return old[0] == new[0] or old[1] == new[1]
    return old == new or (isinstance(old[0], int) and isinstance(new[0], int) and same_file(old, new))


def other_words(old: Mapping[str, Stamp], new: Mapping[str, Stamp]) -> str:
    """The first variable, function or program that differs, even by being named on one side only."""
    names = (name for name in sorted({*old, *new}) if name.startswith((VARIABLE, FUNCTION, FOUND)))
    return next((f"{name} changed" for name in names if old.get(name, ("",)) != new.get(name, ("",))), "")


def same_state(old: Stamp, new: Stamp) -> bool:
    """Compare the stamps of observed files, which may also be folders, links or packages."""
    return old == new or (len(old) == len(new) == 3 and same_file(old, new))


def same_file(old: Stamp | None, new: Stamp | None) -> bool:
    """Compare small files by content, and large ones by size and time."""
    if not old or not new:
        return not old and not new
    if len(old) == len(new) == _FOLDER:
        return old[2] == new[2] or (old[3] == new[3] and bool(old[4] or new[4]))
    if min(len(old), len(new)) > 2 and (len(old) != len(new) or (old[2] and new[2])):
        return old[2:] == new[2:]
    return same_version(old, new)


def same_version(old: Stamp, new: Stamp) -> bool:
    """Whether the sizes are equal, and the times too, as finely as both were kept."""
    times = int(old[1]), int(new[1])
    unit = next((unit for unit in _TIME_UNITS if any(time % unit == 0 for time in times)), 1)
    return old[0] == new[0] and times[0] // unit == times[1] // unit
