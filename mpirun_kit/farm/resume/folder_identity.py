"""Tells a folder from one that is later made under the same name."""

import ctypes
import os
import struct

_STATX_BTIME = 0x800
_AT_EMPTY_PATH = 0x1000
_STATX = struct.Struct("=I76xqI164x")  # of struct statx: its mask, and the seconds and nanoseconds of its birth
_statx = getattr(ctypes.CDLL(None), "statx", None)  # from glibc 2.28 on


def identity(folder: str) -> tuple[int, int]:
    """Its inode, and its time of birth in nanoseconds. Each is 0 where it cannot be had."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return 0, 0
    try:
        return os.fstat(descriptor).st_ino, _birth(descriptor)
    finally:
        os.close(descriptor)


def _birth(descriptor: int) -> int:
    answer = ctypes.create_string_buffer(_STATX.size)
    if _statx is None or _statx(descriptor, b"", _AT_EMPTY_PATH, _STATX_BTIME, answer):
        return 0
    mask, seconds, nanoseconds = _STATX.unpack(answer.raw)
    return int(seconds * 10**9 + nanoseconds) if mask & _STATX_BTIME else 0
