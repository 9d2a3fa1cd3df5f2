"""The shell that runs lines of text, the functions that it inherits, and commands for it."""

import codecs
import contextlib
import functools
import os
import re
import shlex
from collections.abc import Mapping

SH = "/bin/sh"
_escape = codecs.getencoder("unicode_escape")


@functools.cache
def default_shell() -> str:
    """The path of bash wherever there is one, or else of sh."""
    folders = ("/bin", "/usr/bin", *os.environ.get("PATH", "").split(os.pathsep))
    paths = (os.path.join(folder, "bash") for folder in folders if os.path.isabs(folder))
    return next((path for path in paths if os.access(path, os.X_OK)), SH)


def is_default(shell: str) -> bool:
    """Whether a ``#!`` line, with its options, asks for the default shell."""
    return os.path.basename(shell.split()[0]) in ("sh", "bash")


def is_bash(shell: str) -> bool:
    return is_default(shell) and default_shell() != SH


def exported_functions(environ: Mapping[str, str]) -> dict[str, str]:
    """The definitions that bash's ``export -f`` has put in the environment, by name."""
    names = (re.fullmatch(r"BASH_FUNC_(.+)(?:%%|\(\))", name) for name in environ if name[:10] == "BASH_FUNC_")
    return {found[1]: environ[found[0]] for found in names if found}


def quoted(text: bytes) -> bytes:
    """The text as one word of bash, in ASCII."""
    return b"$'%b'" % _escape(text.decode("latin-1"))[0].replace(b"'", b"\\'")


def numbered(text: bytes, number: int) -> bytes:
    """A command that runs this text as if it began on that line. Anywhere else, bash would undo the assignment."""
    return b'builtin eval %b "${0:$((LINENO = %d)):0}"' % (quoted(text), number)


def entering(directory: str | None) -> bytes:
    """A command that enters the directory, unless this process is there already."""
    with contextlib.suppress(FileNotFoundError):
        if directory is None or directory == os.getcwd():
            return b""
    return os.fsencode(f"cd {shlex.quote(directory or '')} || exit 126; ")
