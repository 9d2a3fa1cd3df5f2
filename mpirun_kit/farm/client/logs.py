"""A file of output for each line of a command file."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from mpirun_kit.errors import InvalidValue

_FIELD = re.compile(r"\{(line|file)(?::(0?[0-9]{1,2})d?)?\}")


class Logs:
    """A line's first output in this run replaces its file. A retry's is added."""

    def __init__(self, pattern: str, files: Sequence[str]) -> None:
        fields = {match[1] for match in _FIELD.finditer(pattern)}
        if "line" not in fields or re.search(r"\{.*\}", _FIELD.sub("", pattern)):
            raise InvalidValue(
                f"The logs' name {pattern!r} must hold {{line}}, and may hold {{file}}, as in 'logs/{{line}}.log'."
            )
        if len({os.path.basename(name) if "file" in fields else "" for name in files}) < len(files):
            raise InvalidValue(
                f"Lines of different command files would share the log {pattern!r}. "
                "Put {file} in it, and give the files different names."
            )
        self._pattern, self._folder = pattern, os.getcwd()
        self._begun: set[str] = set()
        folder = os.path.dirname(self._path(files[0], 1) if "{" not in os.path.dirname(pattern) else "")
        try:
            os.makedirs(folder or ".", exist_ok=True)
        except OSError as error:
            raise InvalidValue(f"Cannot make the folder for the logs, {folder}: {error.strerror}.") from None

    def _path(self, file: str, line: int) -> str:
        def field(match: re.Match[str]) -> str:
            return format(line, match[2] or "") if match[1] == "line" else os.path.basename(file)

        return os.path.join(self._folder, _FIELD.sub(field, self._pattern))

    def write(self, file: str, line: int, data: bytes) -> None:
        path = self._path(file, line)
        begun = path in self._begun
        if not begun:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._begun.add(path)
        if data or not begun:
            with open(path, "ab" if begun else "wb") as log:
                log.write(data)
