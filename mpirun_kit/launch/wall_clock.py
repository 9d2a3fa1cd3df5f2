"""Tells a launch that its job is about to end, so that it can say where its ranks are."""

import re
import threading
import time
from collections.abc import Callable, Mapping

from mpirun_kit.cluster.plugin_api.scheduler import Scheduler
from mpirun_kit.errors import MPIEnvironmentInvalid

BEFORE_THE_END = 30.0  # seconds
_FIRST_ASK = 5.0  # seconds from the start, so that a short launch asks the scheduler nothing
_ASK_EVERY = 600.0


def stated_end(environ: Mapping[str, str]) -> float | None:
    if not (text := environ.get("MPIRUN_KIT_END_TIME")):
        return None
    if not re.fullmatch(r"\d+(\.\d*)?", text):
        raise MPIEnvironmentInvalid(
            f"MPIRUN_KIT_END_TIME={text!r} is not a time in seconds since 1970, as from date +%s."
        )
    return float(text)


def shortly_before_the_end(
    scheduler: Scheduler | None, environ: Mapping[str, str], act: Callable[[float], object]
) -> threading.Event:
    """Call ``act`` with the seconds that are left, unless the event that is returned is set first."""
    stated = stated_end(environ)
    began = time.time()
    is_over = threading.Event()

    def wait() -> None:
        pause = 0.0 if stated else _FIRST_ASK
        while not is_over.wait(pause):
            end = stated or (scheduler and scheduler.end_time(environ))
            if not end:
                pause = _ASK_EVERY
            elif (pause := min(end - min(BEFORE_THE_END, (end - began) / 2) - time.time(), _ASK_EVERY)) < 1:
                if not is_over.is_set():
                    act(max(0.0, end - time.time()))
                return

    if stated or scheduler:
        threading.Thread(target=wait, name="mpirun_kit wall clock", daemon=True).start()
    return is_over
