"""What the screen does on one node. It only reports, and launch/bad_nodes/screen.py compares the nodes."""

import contextlib
import errno
import hashlib
import math
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mpirun_kit.process import cgroups, devices, shared_disk, tree
from mpirun_kit.units import brief, ending, span

_WITHIN = 10.0  # seconds for all checks
_TIMED_FOR = 1.0  # seconds at least, so that a stray load shows
_MEMORY = 8 << 20  # bytes that are copied for each CPU


def examine(
    _helper: object, gpu_variable: str, node_test: str, folders: Mapping[str, str], files: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Report the node's size, its sums and their time, and its faults by check. One that hangs holds no other up.

    Each of ``folders`` comes with a file that is in it, if it takes any.
    """
    yield {}  # it has begun
    deadline = time.monotonic() + _WITHIN
    found: dict[str, Any] = {}
    faults = {"calculation": f"it did not finish a calculation in {span(_WITHIN)}"}
    faults["disk"] = f"its disk did not answer in {span(_WITHIN)}"

    def check(name: str, action: Callable[[], object]) -> threading.Thread:
        thread = threading.Thread(target=lambda: (action(), faults.pop(name)), daemon=True)
        thread.start()
        return thread

    disk = check("disk", lambda: faults.update(_faults_of_files(folders, files)))
    check("calculation", lambda: found.update(_measure(gpu_variable))).join(_WITHIN)
    if node_test and (failure := _run_test(node_test, max(deadline - time.monotonic(), 1))):
        faults["node_test"] = f"the site's node_test {failure}"
    disk.join(deadline - time.monotonic())
    yield {**found, "faults": dict(faults)}


def _faults_of_files(folders: Mapping[str, str], files: Sequence[str]) -> dict[str, str]:
    faults = {}
    for folder, marker in folders.items():
        try:
            shared_disk.refresh(folder)
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
            if marker and not shared_disk.exists(marker):  # as on a mount point with nothing mounted
                raise OSError(errno.ESTALE, "it is not the one that the script sees")
            if marker:
                _write_in(folder)
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            faults["space" if is_full else "folder"] = f"it cannot use the folder {folder}: {error.strerror}"
    for path in files:
        try:
            shared_disk.refresh(path)
            with open(path, "rb", buffering=0) as file:
                file.read(1)
        except OSError as error:
            return {**faults, f"file {path}": f"it cannot read {path}: {error.strerror}"}
    return faults


def _write_in(folder: str) -> None:
    data = os.urandom(4096)
    with tempfile.NamedTemporaryFile(prefix=".mpirun_kit.", dir=folder) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
        if os.pread(file.fileno(), len(data), 0) != data:
            raise OSError(errno.EIO, "a file reads back wrong")


def _measure(gpu_variable: str) -> dict[str, Any]:
    """Calculate on each CPU in turn. Only this thread is moved."""
    cpus = os.sched_getaffinity(0)
    data, sums, count = bytes(range(256)) * (_MEMORY // 256), set(), 0
    began = time.monotonic()
    while time.monotonic() - began < _TIMED_FOR:
        for cpu in cpus:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, [cpu])
            sums.add(_calculate(data))
            count += 1
    seconds = (time.monotonic() - began) / count
    with contextlib.suppress(OSError):  # the kernel cuts this down to what the job has
        os.sched_setaffinity(0, range(max(os.sysconf("SC_NPROCESSORS_CONF"), *(cpu + 1 for cpu in cpus))))
    files = devices.openable(gpu_variable)
    gpus = len(devices.visible(gpu_variable, os.environ) or ()) if files is None else len(files)
    size = {"CPU": len(os.sched_getaffinity(0)), "GPU": gpus, "memory": cgroups.limit()}
    return {**size, "sums": sorted(sums), "seconds": seconds}


def _calculate(data: bytes) -> str:
    """Arithmetic that IEEE 754 fixes to the last bit, and in which any error grows, with a copy through memory."""
    value = 0.3
    for _ in range(20_000):
        value = math.sqrt(value * value) * 3.99 * (1 - value)
    return hashlib.sha256(f"{value.hex()} {bytearray(data) == data}".encode()).hexdigest()[:16]


def _run_test(text: str, timeout: float) -> str:
    """How the site's test failed, with the last line that it printed. Nothing, if it passed."""
    with tempfile.TemporaryFile() as output:
        if (status := tree.run_within(text, timeout, os.environ, stdout=output, stderr=output)) is None:
            return f"did not end in {span(timeout)}"
        output.seek(max(0, output.tell() - 1000))
        said = output.read().decode(errors="replace").strip().rpartition("\n")[2]
    return f"{ending(status)}{f': {brief(said, 120)}' if said else ''}" if status else ""
