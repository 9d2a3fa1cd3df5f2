"""Shows a farm's output, events and progress to whoever started it."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Any

from mpirun_kit.farm.ledger import Ledger, Listener
from mpirun_kit.launch.registry import registry
from mpirun_kit.units import brief, span

_MAX_ALIKE = 20
_LOG_EVERY = 60.0


class Console(Listener):
    """``shown`` names the kinds of event to print. With ``total`` it shows progress: a bar, or a line now and then."""

    def __init__(self, shown: tuple[str, ...], total: int = 0, prefix: str = "mpirun_kit") -> None:
        self._shown, self._total, self._prefix = dict.fromkeys(shown, 0), total, prefix
        self._began = self._logged = time.monotonic()
        self._bar: Any = None
        self._listeners = registry().has("event")

    def _write(self, stream: int, data: bytes) -> None:
        file = sys.stdout if stream == 1 else sys.stderr
        if self._bar is not None:
            self._bar.clear()
        # The work matters more than a reader who has gone away, and the state folder keeps the output.
        with contextlib.suppress(BrokenPipeError, ValueError):
            if hasattr(file, "buffer"):
                file.flush()
                file.buffer.write(data)
            else:
                file.write(data.decode(errors="replace"))
            file.flush()

    def output(self, stream: int, data: bytes) -> None:
        try:
            self._write(stream, data)
        except OSError as error:
            if stream == 1:
                self.event("output", "the farm", f"cannot pass on its tasks' output: {error.strerror}")

    def say(self, text: str) -> None:
        self.output(2, f"{self._prefix}: {text}\n".encode(errors="backslashreplace"))

    def event(self, kind: str, subject: object, message: str) -> None:
        if self._listeners:
            registry().emit(kind, subject, message)
        if kind in self._shown or kind == "output":
            count = self._shown[kind] = self._shown.get(kind, 0) + 1
            if kind == "log" or kind == "verdict" or count <= _MAX_ALIKE:
                lead = {"log": "{}: ", "verdict": "{} is ", "node_lost": ""}.get(kind, "{} ")
                self.say(lead.format(brief(str(subject), 120)) + message)
            elif count == _MAX_ALIKE + 1:
                self.say(f"further '{kind}' messages are not shown")

    def tick(self, ledger: Ledger) -> None:
        if not self._total:
            return
        ended, failed, now = self._total - len(ledger.open), ledger.counts["failed"], time.monotonic()
        if self._bar is None and now - self._began > 0.5 and sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(total=self._total, initial=ended, unit="line", leave=False, dynamic_ncols=True)
        if self._bar is not None:
            self._bar.set_postfix_str(f"{failed} failed" if failed else "", refresh=False)
            self._bar.update(ended - self._bar.n)
            self._bar.refresh()
        elif now - self._logged >= _LOG_EVERY:
            self._logged = now
            self.say(f"{ended:,} of {self._total:,} lines ended, {failed:,} failed, after {span(now - self._began)}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
