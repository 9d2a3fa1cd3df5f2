"""Reads files of shell lines."""

import os
import re
import stat
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from mpirun_kit.errors import InvalidValue, warn
from mpirun_kit.farm.cmdfile import dialects
from mpirun_kit.units import brief

MAX_LINES = 10_000_000
MAX_LINE = 500_000  # characters; with the environment it must fit the kernel's limit on a command
BARRIER = "wait"  # later lines start when all earlier ones have ended

_SHEBANG = re.compile(r"#! ?(?:/usr/bin/env +(?:-S +)?)?(\S*\b(?:ba|da|k|z|)sh[\d.]*)(?!\S)((?:\s+-*\w+)*)")
_BARRIER = re.compile(r"""wait(?:[ \t]+"?\$[!\w{}\[\]@*]+"?)*[ \t]*;?(?:[ \t]+#.*)?""")
_STARTS_WITH_WAIT = re.compile(r"wait(?![^\s;&|])")
Line = tuple[int, str]


@dataclass
class CommandFile:
    """A file's commands, each with its line number. ``shell`` is what a ``#!`` line asks for, with its options."""

    name: str
    shell: str = "/bin/sh"
    numbers: list[int] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    background: set[int] = field(default_factory=set)  # the numbers of those that end with &

    def __iter__(self) -> Iterator[Line]:
        return zip(self.numbers, self.commands, strict=True)


def is_stream(path: str | os.PathLike[str]) -> bool:
    """Whether its lines may be slow to come."""
    try:
        mode = os.stat(0 if os.fspath(path) == "-" else path).st_mode
    except OSError:
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or stat.S_ISCHR(mode)


def read(path: str | os.PathLike[str]) -> CommandFile:
    reader = CommandReader(path)
    for number, command in reader:
        reader.file.numbers.append(number)
        reader.file.commands.append(command)
    return reader.file


class CommandReader:
    """Gives each command as soon as it is whole. ``-`` is standard input. Bytes that are not UTF-8 stay as they are."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fspath(path)
        self.file = CommandFile("stdin" if self._path == "-" else self._path)
        self._cautioned: set[str] = set()
        self._prefix = self._suffix = ""
        self._extra = 0  # commands that ranges of ranks have added

    def _lines(self) -> Iterator[Line]:
        stdin = self._path == "-"
        try:
            source = (sys.stdin.fileno() if sys.stdin else 0) if stdin else self._path
            with open(source, encoding="utf-8-sig", errors="surrogateescape", newline="\n", closefd=not stdin) as file:
                for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 3), ""), 1):
                    text = line.rstrip("\r\n")
                    if "\0" in text or "\r" in text or len(text) > MAX_LINE or number > MAX_LINES:
                        raise self._refusal(number, _problem(text))
                    yield number, text
        except OSError as error:
            raise InvalidValue(
                f"Cannot read the command file {self._path}: {error.strerror}. Check the path."
            ) from None

    def _refusal(self, number: int, problem: str) -> InvalidValue:
        return InvalidValue(f"{self.file.name}, line {number} {problem}.")

    def _caution(self, number: int, kind: str, message: str) -> None:
        if message and kind not in self._cautioned:
            self._cautioned.add(kind)
            warn(f"{self.file.name}, line {number}: {message}")

    def __iter__(self) -> Iterator[Line]:
        lines = self._lines()
        for number, whole in lines:
            text, ranks = whole.lstrip(" \t\ufeff"), None  # files joined by cat may each bring a BOM
            if text[:1].isdigit():
                ranks, text = dialects.ranks_of(text)
            if not text.strip("\x1a \t\f\xa0"):  # DOS ended a file with Ctrl-Z
                continue
            if text[0] == "#":
                yield from self._comment(number, text)
            elif text[0] == "w" and _BARRIER.fullmatch(text.rstrip()):
                yield number, BARRIER
            elif ranks:
                yield from self._for_ranks(number, ranks, self._command(number, text, lines))
            else:
                yield number, self._command(number, self._prefix + text + self._suffix, lines)

    def _comment(self, number: int, text: str) -> Iterator[Line]:
        if number == 1 and (shebang := _SHEBANG.match(text)):
            self.file.shell = shebang[1] + shebang[2]
        elif number == 1 and text.startswith("#!"):
            self._caution(
                1, "#!", f"{brief(text, 80)} is not followed, and lines run in /bin/sh. Name bash, ksh or zsh."
            )
        elif directive := dialects.DISBATCH.match(text):
            word, rest = directive[1].upper(), directive[2]
            if word == "PREFIX":
                self._prefix = rest
            elif word == "SUFFIX":
                self._suffix = rest
            elif word == "BARRIER":
                yield number, BARRIER
            if word not in ("PREFIX", "SUFFIX") and (word != "BARRIER" or rest.strip()):
                advice = "Of disBatch's directives, PREFIX, SUFFIX and a plain BARRIER are. Write the lines out."
                self._caution(number, word, f"{brief(text, 80)} is not followed. {advice}")

    def _for_ranks(self, number: int, ranks: list[range], command: str) -> Iterator[Line]:
        self._extra += sum(map(len, ranks)) - 1
        if not all(ranks) or number + self._extra > MAX_LINES:
            raise self._refusal(number, f"has a range of ranks that runs backwards, or past {MAX_LINES:,} commands")
        return ((number, text) for text in dialects.for_each_rank(ranks, command))

    def _command(self, number: int, text: str, lines: Iterator[Line]) -> str:
        """With the lines that belong to it."""
        if text[0] == "*" and dialects.OTHER_RANKS.match(text):
            raise self._refusal(number, "is for srun's other ranks, *, but a farm has no count of ranks. Give a range")
        command = text.rstrip(" \t")
        if "sets up" not in self._cautioned:
            self._caution(number, "sets up", dialects.only_sets_up(command))
        if text[0] == "w" and _STARTS_WITH_WAIT.match(text):
            self._caution(number, "wait", "this wait does not wait for other lines. Put it on a line of its own.")
        if not dialects.needs_a_look(command):
            return command
        while (found := dialects.outline(text)).continued:
            if (following := next(lines, None)) is None:
                break
            text = text[:-1] + following[1] if found.bare.endswith("\\") else f"{text}\n{following[1]}"
            if len(text) > MAX_LINE or (following[0] - number) * len(text) > 1000 * MAX_LINE:
                raise self._refusal(number, "goes on for too many lines. Put it in a script")
        for kind, message in dialects.cautions(text, found.bare):
            self._caution(number, kind, message)
        if found.ends_in_background:
            self.file.background.add(number)
        if found.loses_a_status:
            self._caution(number, "& &", "only the status of the last command counts. Give each a line of its own.")
        if found.abandons_work:
            advice = "The line counts as done without it. End the line with '; wait'."
            by = ">(...)" if ">(" in found.bare else "&"
            self._caution(number, by, f"work is left in the background by {by}. {advice}")
        if not text.rstrip(" \t").endswith("\\"):
            text = text.rstrip(" \t")
        return "\n".join([text, *(line for each in found.documents for line in self._document(number, each, lines))])

    def _document(self, number: int, document: dialects.HereDocument, lines: Iterator[Line]) -> Iterator[str]:
        size, advice = 0, ""
        for later, line in lines:
            yield line
            if (line.lstrip("\t") if document.strips_tabs else line) == document.end:
                return
            if not advice and line.strip() == document.end:
                advice = f". Remove the spaces around it on line {later}"
            if (size := size + len(line) + 1) > MAX_LINE:
                break
        problem = f"starts a here-document, and no line {document.end} ends it"
        raise self._refusal(number, problem + (advice or f" within {MAX_LINE:,} characters"))


def _problem(text: str) -> str:
    if "\0" in text:
        return "holds a NUL byte, so the file is UTF-16 or not text. Save it as UTF-8"
    if "\r" in text:
        return "holds a carriage return that does not end it. Save the file with LF or CRLF line ends"
    if len(text) > MAX_LINE:
        return f"is longer than {MAX_LINE:,} characters. Put it in a script"
    return f"is past the limit of {MAX_LINES:,} lines. Split the file"
