"""What the commands share: how errors and warnings reach the user."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable

from mpirun_kit.errors import CommandTimeout, JobHung, MpirunKitError, MpirunKitWarning

BAD_INPUT, TIMED_OUT = 2, 124


def guarded(name: str, action: Callable[[], int]) -> int:
    """Run a command, and turn the kit's errors into a message and a status."""

    def show(message: Warning | str, *_: object, **__: object) -> None:
        print(f"{name}: warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("default", MpirunKitWarning)
        warnings.showwarning = show
        try:
            status = action()
            sys.stdout.flush()
            return status
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains again at exit
            return 141
        except (MpirunKitError, OSError) as error:
            plain = isinstance(error, MpirunKitError) or not error.strerror
            text = error if plain else f"{error.strerror}{f': {error.filename}' if error.filename else ''}"  # type: ignore[union-attr]
            print(f"{name}: {text}", file=sys.stderr)
            return TIMED_OUT if isinstance(error, (CommandTimeout, JobHung)) else BAD_INPUT
        except KeyboardInterrupt:
            print(f"{name}: interrupted", file=sys.stderr)
            return 130
