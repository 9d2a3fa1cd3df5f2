"""Makes and removes what a plan needs on disk."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil

from mpirun_kit.cluster.facts import output_of
from mpirun_kit.errors import MPIConfigError
from mpirun_kit.launch.plan import Plan

_run_once = functools.cache(output_of)


def prepare(planned: Plan) -> None:
    details = planned.details
    if details.before:
        _run_once(*details.before)
    if details.wrapper.wanted:
        with contextlib.suppress(OSError):  # the ranks then report by standard error
            os.makedirs(details.folder, 0o700, exist_ok=True)
    try:
        if planned.files or details.needs_folder:
            os.makedirs(details.folder, 0o700, exist_ok=True)
        for path, text in planned.files.items():
            mode = 0o777 if text.startswith("#!") else 0o666
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
                file.write(os.fsencode(text))
    except OSError as error:
        remove(planned)
        raise MPIConfigError(
            f"Cannot write the launch's files in {details.folder}: {error.strerror}. "
            "Set MPIRUN_KIT_SCRATCH to a folder that you can write and all nodes see."
        ) from None


def remove(planned: Plan) -> None:
    if planned.files or planned.details.needs_folder or planned.details.wrapper.wanted:
        shutil.rmtree(planned.details.folder, ignore_errors=True)
