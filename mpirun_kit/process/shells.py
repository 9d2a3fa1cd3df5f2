"""The shell that runs lines of text, and the functions that it inherits."""

import functools
import os
import re
from collections.abc import Mapping

SH = "/bin/sh"


@functools.cache
def default_shell() -> str:
    """bash, wherever there is one."""
    folders = ("/bin", "/usr/bin", *os.environ.get("PATH", "").split(os.pathsep))
    paths = (os.path.join(folder, "bash") for folder in folders if os.path.isabs(folder))
    return next((path for path in paths if os.access(path, os.X_OK)), SH)


def is_default(shell: str) -> bool:
    """Whether a ``#!`` line, with its options, asks for the default shell."""
    return os.path.basename(shell.split()[0]) in ("sh", "bash")


def exported_functions(environ: Mapping[str, str]) -> dict[str, str]:
    """The definitions that bash's ``export -f`` has put in the environment, by name."""
    names = ((re.fullmatch(r"BASH_FUNC_(.+)(?:%%|\(\))", name), value) for name, value in environ.items())
    return {found[1]: value for found, value in names if found}
