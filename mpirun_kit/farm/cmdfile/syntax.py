"""Asks the shell itself where a command ends."""

import os
import re
import subprocess
from typing import NamedTuple

from mpirun_kit.process.shells import default_shell

# eval parses a whole command before it runs any of it, so with a return in front nothing of the user's runs.
# Once that command is whole, the lines after it are not read, and the last of them is an error anywhere.
_ASK = "_ask() {{ command eval {text}; }}; _ask 2>&1; printf '\\0%d\\0' $?\n"
_NEVER_VALID = "<;;>"
_STRAY_WORD = re.compile(r"line (\d+): (syntax error near unexpected token .*)")
_PLACE = re.compile(r"^.*?: (?:eval: )?(?:line )?\d+: (?:warning: )?")


class Completeness(NamedTuple):
    """``complaint`` is empty if the text begins with a whole command. If it ``is_hopeless``, no more lines can help."""

    complaint: str
    is_hopeless: bool = False


class ShellParser:
    """One shell, which is started at the first question."""

    def __init__(self) -> None:
        self._shell: subprocess.Popen[bytes] | None = None

    def parse(self, lines: list[str]) -> Completeness:
        text = "return 0; " + "\n".join([*lines, _NEVER_VALID])
        said = self._ask(_ASK.format(text="'" + text.replace("'", "'\\''") + "'"))
        if said is None:
            return Completeness("")
        stray = _STRAY_WORD.search(said)
        if stray and "`<'" not in stray[2] and _NEVER_VALID not in said:
            return Completeness(stray[2], is_hopeless=True)
        complaint = _PLACE.sub("", said.partition("\n")[0])
        return Completeness("unexpected end of file" if stray or _NEVER_VALID in said or not complaint else complaint)

    def _ask(self, question: str) -> str | None:
        """What the shell says against it, if anything. Some errors end the shell."""
        if self._shell is None:
            pipe = subprocess.PIPE
            # Unlike standard input, a script is read in large pieces.
            words = [default_shell(), "/dev/stdin"]
            self._shell = subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=pipe, env={"LC_ALL": "C"}, bufsize=0)
            question = "shopt -s extglob\n" + question
        assert self._shell.stdin is not None and self._shell.stdout is not None
        rest = memoryview(question.encode("utf-8", "surrogateescape"))
        while rest:
            rest = rest[self._shell.stdin.write(rest) :]
        answer = b""
        while answer.count(b"\0") < 2:
            if not (data := os.read(self._shell.stdout.fileno(), 1 << 16)):
                self.close()
                return answer.decode(errors="replace")
            answer += data
        said, status, _ = answer.split(b"\0")
        return None if status == b"0" and not said else said.decode(errors="replace")

    def close(self) -> None:
        if self._shell is not None:
            self._shell.communicate()
            self._shell = None
