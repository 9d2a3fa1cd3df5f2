"""A terminal for a program to write to."""

import contextlib
import os
import pty
import subprocess
from dataclasses import dataclass


@dataclass
class Terminal:
    fd: int  # for the program
    reader: int

    def wait_for(self, text):
        seen = b""
        while text not in seen:
            seen += os.read(self.reader, 1000)


@contextlib.contextmanager
def terminal():
    reader, fd = pty.openpty()
    subprocess.run(["stty", "cols", "100", "rows", "30"], stdin=fd, check=True)
    try:
        yield Terminal(fd, reader)
    finally:
        os.close(reader)
        os.close(fd)
