"""A launch that has been worked out in full and not started."""

from __future__ import annotations

import os
import shlex
import shutil
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mpirun_kit.errors import MPIConfigError
from mpirun_kit.expr.shell import change_directory, command_text

if TYPE_CHECKING:
    from mpirun_kit.launch.layout import Layout
    from mpirun_kit.launch.line import Part


@dataclass(frozen=True, slots=True)
class Details:
    """What explaining and running need beyond the command itself."""

    why_site: str = ""
    why_launcher: str = ""
    parts: tuple[Part, ...] = ()
    why_env: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    layout: Layout | None = None
    unset: tuple[str, ...] = ()
    clear: bool = False
    stack: int | None = None
    folder: str = ""
    obstacle: str = ""  # why it cannot be run here
    binding: str = "none"
    names_hosts: bool = False


@dataclass(frozen=True, slots=True)
class Plan:
    """``argv`` is the command, ``env`` the variables that it sets, and ``files`` the generated files' texts by path.

    ``launcher`` and ``site`` are names, or None where none applies. ``nodes`` is how many the job uses.
    """

    launcher: str | None
    site: str | None
    argv: list[str]
    env: dict[str, str]
    files: dict[str, str] = field(default_factory=dict)
    nodes: int = 1
    cwd: str | None = None
    warnings: tuple[str, ...] = ()
    _details: Details = field(default_factory=Details, repr=False, compare=False)

    def explain(self) -> str:
        """Why this site and launcher, where each rank goes, the reason for each flag, and the generated files."""
        from mpirun_kit.launch.planning.explain import explain

        return explain(self)

    def to_shell(self) -> str:
        """POSIX shell text that writes the files, runs the command, and removes them after a success."""
        details = self._details
        steps = [change_directory(self.cwd)] if self.cwd else []
        steps += [f"unset {' '.join(details.unset)}"] if details.unset else []
        if details.stack is not None:
            steps.append(f"ulimit -S -s {'unlimited' if details.stack < 0 else details.stack // 1024}")
        steps += [f"mkdir -p -m 700 {shlex.quote(details.folder)}"] if self.files else []
        steps += [f"printf %s {shlex.quote(text)} > {shlex.quote(path)}" for path, text in self.files.items()]
        steps.append(command_text(self.argv, self.env.items(), details.clear))
        steps += [f"rm -r {shlex.quote(details.folder)}"] if self.files else []
        return steps[0] if len(steps) == 1 else f"( {' && '.join(steps)} )"

    def _as_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__ if not name.startswith("_")}

    def _write_files(self) -> None:
        try:
            if self.files:
                os.makedirs(self._details.folder, 0o700, exist_ok=True)
            for path, text in self.files.items():
                with open(path, "wb") as file:
                    file.write(os.fsencode(text))
        except OSError as error:
            self._remove_files()
            raise MPIConfigError(
                f"Cannot write the launch's files in {self._details.folder}: {error.strerror}. "
                "Set MPIRUN_KIT_SCRATCH to a folder that you can write and all nodes see."
            ) from None

    def _remove_files(self) -> None:
        if self.files:
            shutil.rmtree(self._details.folder, ignore_errors=True)
