"""This process's limit of open files."""

import os
import resource

_SPARE = 256


def allow_open_files(count: int) -> int:
    """Raise the limit as far as so many more could need, and return how many more it allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = len(os.listdir("/dev/fd"))
    wanted = in_use + count + _SPARE
    if 0 <= soft < wanted:
        soft = wanted if hard < 0 else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return (wanted if soft < 0 else soft) - in_use
