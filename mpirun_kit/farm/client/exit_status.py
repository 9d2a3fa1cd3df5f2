"""The exit status of a script whose farm did not finish."""

import functools
import os
import sys
from types import TracebackType

from mpirun_kit.errors import FarmStopped


@functools.cache
def report_stops() -> None:
    """A ``FarmStopped`` that the script does not catch ends it with 75, as a command file's farm does."""
    usual = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if not isinstance(error, FarmStopped):
            usual(kind, error, traceback)
            return
        print(f"mpirun-kit: {'' if str(error)[:1].isupper() else 'The farm '}{error}", file=sys.stderr)
        if not (sys.flags.inspect or hasattr(sys, "ps1")):
            raise SystemExit(os.EX_TEMPFAIL)

    sys.excepthook = hook


def replace_exit_status(status: int) -> None:
    """For a handler of ``atexit``, which Python gives no way to do that.

    ``os._exit`` would lose what open files have buffered. A handler of C's runs after Python has closed them.
    """
    import ctypes

    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(status), None)
