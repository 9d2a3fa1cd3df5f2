"""The use of NVIDIA GPUs, through NVML."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection

_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # PROC_PID_INIT_INO of Linux


def _holds_gpu(pids: Collection[int]) -> bool:
    """Whether one of the processes has the NVIDIA driver open."""
    if not os.path.exists("/dev/nvidiactl"):
        return False
    for pid in pids:
        with contextlib.suppress(OSError):
            for descriptor in os.scandir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    if os.readlink(descriptor).startswith("/dev/nvidia"):
                        return True
    return False


def _in_container() -> bool:
    """Whether process ids here are not the host's."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino != _FIRST_PID_NAMESPACE
    except OSError:
        return False


class NvidiaSampler:
    """The busiest GPU on which one of the job's processes computes."""

    name = "GPU"

    def __init__(self) -> None:
        self._started = False

    def sample(self, pids: Collection[int]) -> float | None:
        try:
            import pynvml
        except ImportError:
            if _holds_gpu(pids):
                raise RuntimeError("the job holds a GPU, and reading it needs the kit's 'gpu' extra") from None
            return None
        if not self._started:
            try:
                pynvml.nvmlInit()
            except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
                if _holds_gpu(pids):
                    raise
                return None
            self._started = True
        devices = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError_NoPermission):  # another job's device
                devices.append(pynvml.nvmlDeviceGetHandleByIndex(index))
        ours, unreadable, strangers = [], [], []
        for device in devices:
            try:
                users = {user.pid for user in pynvml.nvmlDeviceGetComputeRunningProcesses(device)}
            except (pynvml.NVMLError_NoPermission, pynvml.NVMLError_NotSupported):  # as for the parent of MIG devices
                unreadable.append(device)
                continue
            if not users.isdisjoint(pids):
                ours.append(device)
            elif users and _in_container():  # NVML gives the host's process ids, so these may be ours
                strangers.append(device)
        if not ours and _holds_gpu(pids):
            if unreadable and not strangers:
                raise RuntimeError("the job holds a GPU, and NVML does not say who uses it, as with MIG")
            ours = strangers
        return max((pynvml.nvmlDeviceGetUtilizationRates(device).gpu / 100 for device in ours), default=None)
