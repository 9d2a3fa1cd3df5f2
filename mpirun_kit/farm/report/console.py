"""Shows a farm's output, events and progress to whoever started it, or writes output to a file for each line.

All of it may wait for a reader.
"""

import contextlib
import io
import os
import re
import select
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mpirun_kit.errors import InvalidValue, StateError
from mpirun_kit.farm.tasks.actions import Progress
from mpirun_kit.farm.tasks.tasks import Task
from mpirun_kit.units import brief, span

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

    def restore(self, state: str) -> None:
        """Give each line that an earlier run finished the log of its present number, from the stored output."""
        from mpirun_kit.farm.report.history import Row, replay
        from mpirun_kit.farm.report.status import output_of

        history = replay(state)
        logs: dict[str, list[Row]] = {}
        for row in history.rows.values():
            if row.reused and row.add.line and row.attempts and row.attempts[-1].node:
                logs.setdefault(self._path(row.add.file, row.add.line), []).append(row)
        for path, rows in logs.items():
            if path not in self._begun:
                with contextlib.suppress(OSError, StateError):  # the state folder has what there is of it
                    _make_equal(path, (piece for row in rows for piece in output_of(history, row)))

    def write(self, file: str, line: int, data: bytes) -> None:
        path = self._path(file, line)
        begun = path in self._begun
        if not begun:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._begun.add(path)
        if data or not begun:
            with open(path, "ab" if begun else "wb") as log:
                log.write(data)


def _make_equal(path: str, pieces: Iterable[bytes]) -> None:
    """A file that already has this content is not written."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
        for piece in pieces:
            if (found := file.read(len(piece))) != piece:
                file.seek(-len(found), os.SEEK_CUR)
                file.write(piece)
        if file.tell() != os.fstat(file.fileno()).st_size:
            file.truncate()


ALWAYS_SHOWN = ("verdict", "retry", "relaunch", "node_lost", "warning")
_LEADS = {"log": "{}: ", "verdict": "{} is ", "node_lost": "", "warning": "warning: {} "}
_MAX_ALIKE = 20
_LOG_EVERY = 60.0
_PIECE = 1 << 16


def write(stream: int, data: bytes) -> None:
    """Past Python's own buffer if it can, whose lock a write that waits would hold against the program's exit."""
    file: Any = {1: sys.stdout, 2: sys.stderr}[stream] if stream < 3 else open(stream, "w", closefd=False)
    if file is None or file.closed:
        return
    if type(file) is io.TextIOWrapper and isinstance(getattr(file.buffer, "raw", file.buffer), io.FileIO):
        view = memoryview(data)
        descriptor = file.fileno()
        while view:
            try:
                file.flush()
                view = view[os.write(descriptor, view) :]
            except BlockingIOError:  # another program has made the stream non-blocking
                waiter = select.poll()
                waiter.register(descriptor, select.POLLOUT)
                waiter.poll()
    elif hasattr(file, "buffer"):
        file.flush()
        file.buffer.write(data)
        file.flush()
    else:
        file.write(data.decode(errors="replace"))
        file.flush()


class Console:
    """Prints a farm's output, events and progress.

    ``shown`` names more kinds of event to print. ``unit`` is what progress counts; only lines get it in a log.

    ``label`` is the form of a mark for each line of output. ``lost`` says why output could not be written.
    ``streams`` has two descriptors for each command file that has redirected its output.
    """

    def __init__(
        self,
        shown: tuple[str, ...] = (),
        unit: str = "",
        prefix: str = "mpirun-kit",
        label: str = "",
        logs: Logs | None = None,
        streams: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self._streams = {} if streams is None else streams
        self.shown = dict.fromkeys((*ALWAYS_SHOWN, *shown), 0)
        self._unit, self._prefix, self._label, self._logs = unit, prefix, label, logs
        self._terminal = bool(unit) and sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()
        self.shows_progress = self._terminal or unit == "line"
        self._began = self._logged = self._busy_since = self.moved_at = time.monotonic()
        self._bar: Any = None
        self.lost = ""

    def output(self, task: Task | None, stream: int, data: bytes) -> None:
        if task is not None and (own := self._streams.get(task.spec.file)):
            stream = own[stream - 1]
        try:
            if task is not None and self._logs is not None:
                self._logs.write(task.spec.file, task.line, data)
            elif task is not None and self._label:
                mark = os.fsencode(self._label.format(file=task.spec.file, line=task.line))
                self._write(stream, mark + data[:-1].replace(b"\n", b"\n" + mark) + data[-1:])
            else:
                self._write(stream, data)
        except BrokenPipeError:  # the work matters more than a reader who has gone, and a state folder keeps it all
            pass
        except OSError as error:
            if not self.lost and (stream == 1 or task is not None):
                self.lost = f"cannot pass on its tasks' output: {error.strerror}"
                self.lost += f": {error.filename}" if error.filename else ""
                self.say(f"the farm {self.lost}")

    def _write(self, stream: int, data: bytes) -> None:
        if self._bar is not None:
            self._bar.clear()
        for start in range(0, len(data), _PIECE):
            write(stream, data[start : start + _PIECE])
            self.moved_at = time.monotonic()

    def say(self, text: str) -> None:
        self.output(None, 2, f"{self._prefix}: {text}\n".encode(errors="backslashreplace"))

    def event(self, kind: str, subject: object, message: str) -> None:
        count = self.shown[kind] = self.shown[kind] + 1
        if kind in ("log", "verdict") or count <= _MAX_ALIKE:
            self.say(_LEADS.get(kind, "{} ").format(brief(str(subject), 120)) + message)
        elif count == _MAX_ALIKE + 1:
            self.say(f"further '{kind}' messages are not shown")

    def progress(self, progress: Progress) -> None:
        ended, failed, total = progress
        now = time.monotonic()
        if ended == total:
            self.close()
            self._busy_since = now
        elif self._terminal and now - self._busy_since > 0.5:
            self._draw(progress)
        elif not self._terminal and now - self._logged >= _LOG_EVERY:
            self._logged = now
            self.say(f"{ended:,} of {total:,} lines ended, {failed:,} failed, after {span(now - self._began)}")

    def _draw(self, progress: Progress) -> None:
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(
                total=progress.total, initial=progress.ended, unit=self._unit, leave=False, dynamic_ncols=True
            )
        self._bar.total = progress.total
        self._bar.set_postfix_str(f"{progress.failed} failed" if progress.failed else "", refresh=False)
        self._bar.update(progress.ended - self._bar.n)
        self._bar.refresh()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
