"""Takes a process's stack with a tool that the node has: eu-stack or gdb, and py-spy for Python's own frames."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import NamedTuple

from mpirun_kit.process import proc_table

_DEEPEST = 200  # frames
_EU_FRAME = re.compile(r"(?m)^#\d+ +0x\w+(?: (?!- )(.*?))?(?: - (.*))?$(?:\n +(.+?:\d+)(?::\d+)?$)?")
_GDB_FRAME = re.compile(r"(?m)^#\d+ +(?:0x\w+ in )?(.*?) \([^()]*\)(?: at (.+:\d+)| from (.+))?$")


class Frame(NamedTuple):
    """One call. ``source`` is a file and a line, and ``library`` the path of its binary, where they are known."""

    function: str
    source: str = ""
    library: str = ""

    def __str__(self) -> str:
        return f"{self.function} ({self.source})" if self.source else self.function


@dataclass(frozen=True, slots=True)
class StackGroup:
    """Ranks of one program that are in the same place. ``frames`` starts with the innermost."""

    program: str
    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    frames: tuple[Frame, ...]

    @property
    def place(self) -> str:
        return ", from ".join(map(str, self.frames[:2])) or "code that has no names"


class NoStack(Exception):
    """Why a stack could not be taken."""


def _find(tool: str) -> str | None:
    return shutil.which(tool) or shutil.which(tool, path=os.path.dirname(sys.executable))


def _run(words: list[str], deadline: float) -> subprocess.CompletedProcess[str]:
    env = {**os.environ, "DEBUGINFOD_URLS": "", "LC_ALL": "C"}  # no tool is to fetch symbols from a server
    try:
        if (left := deadline - time.monotonic()) > 0:
            return subprocess.run(
                words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", env=env, timeout=left
            )
    except subprocess.TimeoutExpired:
        pass
    except OSError as error:
        raise NoStack(f"{words[0]} cannot be run: {error.strerror}") from None
    raise NoStack(f"{os.path.basename(words[0])} did not finish in time")


def parse_eu_stack(text: str) -> list[Frame]:
    return [Frame(function, source, library) for function, library, source in _EU_FRAME.findall(text)]


def parse_gdb(text: str) -> list[Frame]:
    return [Frame(name.strip("?"), source, library) for name, source, library in _GDB_FRAME.findall(text)]


def native_stack(pid: int, deadline: float) -> list[Frame]:
    """Of the main thread, the innermost frame first."""
    if tool := _find("eu-stack"):
        done = _run([tool, "-1", "-s", "-m", "-i", "-n", str(_DEEPEST), "-p", str(pid)], deadline)
        frames = parse_eu_stack(done.stdout)
    elif tool := _find("gdb"):
        settings = "set print frame-arguments none", "set width 0", "set auto-load off"
        options = [word for setting in settings for word in ("-iex", setting)]
        done = _run([tool, "-nx", "-batch", *options, "-ex", f"bt {_DEEPEST}", "-p", str(pid)], deadline)
        frames = parse_gdb(done.stdout)
    else:
        raise NoStack("neither eu-stack, from elfutils, nor gdb is installed")
    if frames:
        return frames
    if "Operation not permitted" in done.stderr:
        raise NoStack("ptrace is refused; see /proc/sys/kernel/yama/ptrace_scope")
    raise NoStack(done.stderr.strip().rpartition("\n")[2] or f"{os.path.basename(tool)} found no frame")


def python_stack(pid: int, deadline: float) -> list[Frame]:
    """Nothing, unless the process is a Python and py-spy can read it."""
    maps = proc_table.read(pid, "maps")
    if not re.search(rb"/(lib)?python[\d.]*(\.so[\d.]*)?\n", maps) or not (tool := _find("py-spy")):
        return []
    try:
        threads = json.loads(_run([tool, "dump", "--json", "-p", str(pid)], deadline).stdout)
    except (NoStack, ValueError):
        return []
    main = [thread for thread in threads if thread["os_thread_id"] == pid] or threads[-1:]
    frames = [frame for thread in main for frame in thread["frames"][:_DEEPEST]]
    return [Frame(frame["name"], f"{frame['filename']}:{frame['line']}") for frame in frames]
