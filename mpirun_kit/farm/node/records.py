"""Sends what tasks give to ``logging`` to the caller, for the handlers that the script set up."""

from __future__ import annotations

import logging
import numbers
import os
import sys
from collections.abc import Callable

from mpirun_kit.farm.describe.digests import ATOMS
from mpirun_kit.farm.messages import FromWorker


class _Forwarder(logging.Handler):
    def __init__(self, tell: Callable[[FromWorker], object]) -> None:
        super().__init__()
        self._tell, self._pid = tell, os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if os.getpid() != self._pid:  # a task's fork has no way to the caller but its output
                print(self.format(record), file=sys.stderr)
                return
            self.format(record)  # which fills in its message and the text of its exception
            fields = {name: _plain(value) for name, value in vars(record).items()}
            fields.update(msg=record.message, args=None, exc_info=None)
            self._tell(("record", fields, _handled_here(record.name)))
        except Exception:
            self.handleError(record)


def _plain(value: object) -> object:
    """A number stays one, so that a format such as ``%(error).2f`` works for numpy's too."""
    if type(value) in ATOMS:
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else str(value)


def _handled_here(name: str) -> list[str]:
    """The loggers that an imported module has given handlers, in this process as in the caller's."""
    logger, names = logging.getLogger(name), []
    while logger.parent is not None:
        names += [logger.name] * bool(logger.handlers)
        logger = logger.parent
    return names


def forward(levels: dict[str, int], tell: Callable[[FromWorker], object]) -> None:
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    logging.getLogger().addHandler(_Forwarder(tell))
