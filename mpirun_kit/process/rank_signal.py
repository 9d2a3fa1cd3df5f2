"""Signals the ranks on this node, for a launcher that does not pass a signal on."""

from __future__ import annotations

import contextlib
import os
import sys


def send(mark: str, number: int) -> None:
    """Signal the programs under each shell whose script holds ``mark``."""
    import psutil

    shells = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if any(f"({mark})" in word for word in process.cmdline()[2:4]) and _on_this_host(process.pid):
                shells[process.pid] = process
    for pid, shell in shells.items():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getpgid(pid) == pid:
                os.killpg(pid, number)
            elif shell.ppid() not in shells:
                for child in shell.children():
                    child.send_signal(number)


def _on_this_host(pid: int) -> bool:
    """Nodes that are containers may see one another's processes."""
    try:
        return os.readlink(f"/proc/{pid}/ns/uts") == os.readlink("/proc/self/ns/uts")
    except OSError:
        return True


def main() -> None:
    send(sys.argv[1], int(sys.argv[2]))
