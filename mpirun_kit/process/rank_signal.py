"""Signals the ranks on this node, for a launcher that does not pass a signal on."""

import contextlib
import os
import sys

from mpirun_kit.process import proc_table


def send(folder: str, number: int) -> None:
    """Signal the programs under each wrapper that reports to ``folder``."""
    processes = list(proc_table.processes())
    for process in processes:
        words = proc_table.words(process.pid)
        if len(words) < 4 or not words[3].endswith(f",reports={folder}") or not _on_this_host(process.pid):
            continue
        if process.group == process.pid:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, number)
        else:
            for child in processes:
                if child.parent == process.pid:
                    child.send(number)


def _on_this_host(pid: int) -> bool:
    """Nodes that are containers may see one another's processes."""
    try:
        return os.readlink(f"/proc/{pid}/ns/uts") == os.readlink("/proc/self/ns/uts")
    except OSError:
        return True


def main() -> None:
    send(sys.argv[1], int(sys.argv[2]))
