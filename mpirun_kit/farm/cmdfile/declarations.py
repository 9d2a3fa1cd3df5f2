"""The files that a line declares in its comment, as in ``./m.x > out  # inputs: input.nml fix/*.dat  outputs: out``."""

import fnmatch
import glob
import os
import re
import shlex
import string
from collections.abc import Collection, Mapping

from mpirun_kit.farm.tasks.requests import absolute
from mpirun_kit.farm.wire.messages import Options
from mpirun_kit.process import shared_disk

_COMMENT = re.compile(r"(?im)[ \t;]#[ \t]*((?:in|out)puts[ \t]*:.*)$")
_HEADING = re.compile(r"(?i)(?:^|[ \t,;])(in|out)puts[ \t]*:")


def _comment_of(text: str) -> str:
    """The comment that declares files. One in quotes, or in the body of a here-document, is not the line's."""
    for found in _COMMENT.finditer(text):
        before = text[: found.start()]
        try:
            shlex.split(before, comments=True)
        except ValueError:
            continue
        if "\n" not in before or found.end() == len(text):
            return found[1]
    return ""


def declared(text: str, options: Options, environ: Mapping[str, str], made: Collection[str]) -> Options:
    """The options with the line's files. ``made`` has earlier lines' outputs. Raises ValueError with the reason."""
    _, *fields = _HEADING.split(_comment_of(text))
    paths: dict[str, list[str]] = {"in": [], "out": []}
    for heading, names in zip(fields[::2], fields[1::2], strict=True):
        for name in shlex.split(names, comments=True):
            try:
                name = os.path.expanduser(string.Template(name.removesuffix(",")).substitute(environ))
            except KeyError as error:
                raise ValueError(f"${error.args[0]} is not set") from None
            paths[heading.lower()].append(absolute(os.path.join(options.cwd or ".", name)))
    if wild := [path for path in paths["out"] if glob.has_magic(os.path.relpath(path, options.cwd))]:
        raise ValueError(f"an output cannot be a pattern, as {os.path.basename(wild[0])} is. Name its folder")
    patterns = [path for path in paths["in"] if glob.has_magic(os.path.relpath(path, options.cwd))]
    inputs = [path for path in paths["in"] if path not in patterns]
    inputs += [path for pattern in patterns for path in fnmatch.filter(made, pattern)]
    return options._replace(
        inputs=tuple(dict.fromkeys(inputs)),
        outputs=tuple(dict.fromkeys(paths["out"])),
        real_outputs=tuple((path, real) for path in paths["out"] for real in shared_disk.other_spellings(path)),
        patterns=tuple(patterns),
    )
