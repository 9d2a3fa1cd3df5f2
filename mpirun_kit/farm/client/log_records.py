"""The script's side of its tasks' use of ``logging``."""

from __future__ import annotations

import logging
from typing import Any


def levels() -> dict[str, int]:
    """Of the script's loggers, or nothing if none has a handler."""
    named = {
        name: each for name, each in logging.root.manager.loggerDict.copy().items() if isinstance(each, logging.Logger)
    }
    loggers = {"": logging.root, **named}
    if all(isinstance(handler, logging.NullHandler) for logger in loggers.values() for handler in logger.handlers):
        return {}
    return {name: logger.level for name, logger in loggers.items() if logger.level or not name}


def handle(fields: dict[str, Any], handled: list[str]) -> None:
    """As ``Logger.handle`` does, but not again for the loggers that had their own handlers in the worker."""
    record = logging.makeLogRecord(fields)
    first = logging.getLogger(record.name)
    if not handled:
        first.handle(record)
        return
    logger: logging.Logger | None = first
    while logger is not None:
        for handler in () if logger.name in handled else logger.handlers:
            if record.levelno >= handler.level:
                handler.handle(record)
        logger = logger.parent if logger.propagate else None
