"""Counts, durations, sizes and exit statuses, as people type and read them."""

import numbers
import operator
import re
import signal
from typing import Any

from mpirun_kit.errors import InvalidValue

_UNITS = {"": 1.0, "ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_ISO_DURATION = r"p(?:{0}w)?(?:{0}d)?(?:t(?=\d)(?:{0}h)?(?:{0}m)?(?:{0}s)?)?".format(r"(\d+(?:\.\d+)?)")
_ISO_UNITS = (7 * 86400, 86400, 3600, 60, 1)  # a month and a year have no one length
TIMED_OUT = 124  # the status of a command that the kit has stopped, as from timeout(1)
_LONGEST = 365 * 86400


def seconds(value: float | str, what: str) -> float:
    """A positive duration in seconds, from a number, ``10m``, ``2h``, ``[D-]HH:MM:SS`` or ISO 8601's ``PT30M``."""
    result = -1.0
    if isinstance(value, str):
        text = value.strip().lower()
        if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]?\d):([0-5]?\d)", text):
            result = float(clock[1] or 0) * 86400 + float(clock[2]) * 3600 + float(clock[3]) * 60 + float(clock[4])
        elif text[:1] == "p" and (parts := re.fullmatch(_ISO_DURATION, text)):
            result = sum(float(part or 0) * unit for part, unit in zip(parts.groups(), _ISO_UNITS, strict=True))
        elif scaled := re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(ms|[smhd]?)", text):
            result = float(scaled[1]) * _UNITS[scaled[2]]
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        result = float(value)
    if not 0 < result <= _LONGEST:
        raise InvalidValue(
            f"{what}: {value!r} is not a duration above zero and within a year. "
            "Give seconds, 10m, 2h, HH:MM:SS or PT30M."
        )
    return float(result)


def size(value: int | str, what: str) -> int:
    """An amount of memory in bytes, from ``512M``, ``1.5G`` or ``2TB``. The units are powers of 1024."""
    result = 0
    if isinstance(value, str):
        if match := re.fullmatch(r"([0-9]{1,15}\.?[0-9]{0,9}) ?([KMGT])(I?B)?", value.strip().upper()):
            result = int(float(match[1]) * 1024 ** (1 + "KMGT".index(match[2])))
    elif isinstance(value, numbers.Real) and not isinstance(value, bool) and 1 << 20 <= float(value) < 1 << 60:
        result = int(float(value))  # a smaller number was surely not meant as bytes
    if result <= 0:
        raise InvalidValue(f"{what}: {value!r} is not an amount of memory. Give it with its unit, such as 512M or 6G.")
    return result


def size_text(amount: int) -> str:
    """A size as text, such as ``1.5G``, to three digits or so."""
    power = min(max((amount.bit_length() - 1) // 10, 1), 4)
    return f"{amount / 1024**power:.4g}{'KMGT'[power - 1]}"


def size_to_ask(peak: int) -> str:
    """A round size with a fifth to spare."""
    wanted = int(peak * 1.2)
    step = max(16 << 20, 1 << max(0, wanted.bit_length() - 4))
    return size_text(max(1, -(-wanted // step)) * step)


def clock_seconds(text: str) -> float | None:
    """``[D-][HH:]MM:SS``, as schedulers print it, in seconds."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text.strip())):
        return None
    return float(sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True)))


def clock_text(duration: int) -> str:
    """Seconds as ``HH:MM:SS``."""
    minutes, rest = divmod(duration, 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest:02}"


def whole(value: Any, what: str, least: int = 1) -> int:
    """``value`` as an int of at least ``least``."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise InvalidValue(f"{what} must be a whole number of at least {least}, not {value!r}.")
    return operator.index(value)


def counted(number: int, noun: str) -> str:
    """A number with its noun: ``1 node``, ``2 nodes``."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def span(duration: float) -> str:
    """A duration for people to read."""
    if duration < 1:
        return f"{duration * 1000:.0f} ms"
    if duration < 120:
        return f"{duration:.1f} s".replace(".0 ", " ")
    minutes, rest = divmod(round(duration), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def shell_status(status: int) -> int:
    """A status as a shell reports it: 128 plus the number for a signal."""
    return 128 - status if status < 0 else status


def ending(status: int) -> str:
    """How a process ended, in words."""
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"


def printable(text: str) -> str:
    """``text`` with any bytes that are not UTF-8 written as escapes."""
    if text.isascii():
        return text
    try:
        return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    except UnicodeEncodeError:
        return text.encode("utf-8", "backslashreplace").decode()


def brief(text: str, limit: int = 300) -> str:
    """``text`` cut to a length that suits a message."""
    return text if len(text) <= limit else text[: limit - 3] + "..."
