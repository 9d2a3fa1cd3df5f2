"""Reads files of shell lines. It asks the shell itself where a command ends."""

import collections
import contextlib
import itertools
import os
import re
import stat
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from mpirun_kit import shells
from mpirun_kit.errors import InvalidValue
from mpirun_kit.farm.cmdfile import parsing, rule
from mpirun_kit.farm.cmdfile.rule import WORK, Meaning, Refusal, Rule, Sharing
from mpirun_kit.shells import default_shell, plain_programs
from mpirun_kit.units import brief

# eval parses a whole command before it runs any of it, so with a return in front nothing of the user's runs.
# Once that command is whole, the lines after it are not read, and the last of them is an error anywhere.
_ASK = "_ask() {{ command eval {text}; }}; _ask 2>&1; printf '\\0%d\\0' $?\n"
_NEVER_VALID = "<;;>"
_STRAY_WORD = re.compile(r"line (\d+): (syntax error near unexpected token .*)")
_PLACE = re.compile(r"^.*?: (?:eval: )?(?:line )?\d+: (?:warning: )?")

MAX_LINES = 10_000_000
MAX_LINE = 500_000  # characters; with the environment it must fit the kernel's limit on a command
BARRIER = "wait"  # later lines start when all earlier ones have ended

_SHEBANG = re.compile(r"#! ?(?:/usr/bin/env +(?:-S +)?)?(\S*\b(?:ba|da|k|z|)sh[\d.]*)(?!\S)((?:\s+-*\w+)*)")
_DIGITS = re.compile(r"[0-9]+")
_MOST_SHAPES = 10_000
Line = tuple[int, str]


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


@dataclass
class CommandFile:
    """A file's commands, each with its line number. ``shell`` is what a ``#!`` line asks for, with its options."""

    name: str
    shell: str = "/bin/sh"
    numbers: list[int] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    meanings: dict[Line, Meaning] = field(default_factory=dict)  # of those that are not plain work
    for_ranks: set[int] = field(default_factory=set)  # the numbers of the lines that have ranks in front
    last_wait: float = 0  # its number
    new_rule: Callable[[], Rule] | None = None  # if a script may define functions, and so change what lines mean
    unread: Iterable[Line] | None = None  # in place of the commands, if they are to run as they come

    @property
    def needs_a_thread(self) -> bool:
        """Whether its later lines may be slow to come, or depend on how earlier ones end."""
        if self.unread:
            return True
        meanings = self.meanings.values()
        return any(meaning.setup or (meaning.is_guard and self.last_wait) for meaning in meanings)

    def __iter__(self) -> Iterator[Line]:
        return zip(self.numbers, self.commands, strict=True)

    def meanings_by(self, rule: Rule, lines: Iterable[Line]) -> Iterator[tuple[Line, Meaning]]:
        """Judge each line as it is reached. Raises InvalidValue for one that cannot be read, or is refused."""
        try:
            for line in lines:
                meaning = rule.meaning_of(*line, line[0] in self.for_ranks)
                if meaning is not WORK and not shells.is_bash(self.shell):
                    if meaning.setup:
                        raise Refusal("changes the shell for later lines, which only bash can do here. Name it in #!")
                    if "PIPESTATUS[0]}; } 28" in meaning.text:
                        raise Refusal("has >(...), which can be waited for only under bash. Name bash in #!")
                yield line, meaning
            rule.finish()
        except Refusal as refusal:
            raise InvalidValue(f"{self.name}, line {refusal.number or line[0]} {refusal.problem}.") from None


def read_or_follow(path: str, hidden: Collection[str]) -> CommandFile:
    """Read a file for a farm, or leave its lines ``unread`` if they may be slow to come."""
    if not _is_stream(path):
        return read(path, Sharing.SHELL, hidden)
    reader = _Reader(path, Sharing.SHELL, hidden, is_whole=False)
    reader.file.unread = reader
    return reader.file


def _is_stream(path: str) -> bool:
    try:
        mode = os.stat(0 if path == "-" else path).st_mode
    except OSError:
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or stat.S_ISCHR(mode)


def read(path: str | os.PathLike[str], sharing: Sharing = Sharing.SHELL, hidden: Collection[str] = ()) -> CommandFile:
    """Read and judge a whole file. ``hidden`` are the farm's variables that lines of work do not get."""
    reader = _Reader(os.fspath(path), sharing, hidden, is_whole=True)
    file, sources = reader.file, False
    assert file.new_rule is not None
    for line, meaning in file.meanings_by(file.new_rule(), reader):
        file.numbers.append(line[0])
        file.commands.append(line[1])
        if meaning is not WORK and meaning != Meaning(text=line[1]):
            file.meanings[line] = meaning
            file.last_wait = (
                line[0] + meaning.waits_after if meaning.waits_before or meaning.waits_after else file.last_wait
            )
            sources |= meaning.setup is not None and parsing.runs_scripts(meaning.setup)
    file.new_rule = file.new_rule if sources else None
    return file


class _Reader:
    """Gives each command as soon as it is whole. ``-`` is standard input. Bytes that are not UTF-8 stay as they are.

    If the file ``is_whole``, none of it runs before all is read.
    """

    def __init__(self, path: str, sharing: Sharing, hidden: Collection[str], is_whole: bool) -> None:
        self._path = path
        self.file = CommandFile("stdin" if path == "-" else path, new_rule=lambda: Rule(os.environ, sharing, hidden))
        self._is_whole = is_whole
        self._parser = ShellParser()
        self._whole_shapes: set[str] = set()  # of single lines, without their digits
        self._ahead: collections.deque[Line] = collections.deque()  # lines that have been read, and not yet taken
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
                        raise Refusal(_problem(text), number)
                    yield number, text
        except OSError as error:
            raise InvalidValue(
                f"Cannot read the command file {self._path}: {error.strerror}. Check the path."
            ) from None

    def __iter__(self) -> Iterator[Line]:
        with contextlib.closing(self._parser):
            yield from self._commands(self._lines())

    def _commands(self, lines: Iterator[Line]) -> Iterator[Line]:
        while line := (self._ahead.popleft() if self._ahead else next(lines, None)):
            number, whole = line
            text, ranks = whole.lstrip(" \t\ufeff"), None  # files joined by cat may each bring a BOM
            if text[:1].isdigit():
                ranks, text = rule.ranks_of(text)
            if not text.strip("\x1a \t\f\xa0"):  # DOS ended a file with Ctrl-Z
                continue
            if text[0] == "#":
                yield from self._comment(number, text)
                continue
            if text[0] == "*" and rule.OTHER_RANKS.match(text):
                raise Refusal("is for srun's other ranks, *, but a farm has no count of ranks. Give a range", number)
            if not ranks and text != BARRIER:
                text = self._prefix + text + self._suffix
            plain = text.rstrip(" \t")
            text = plain if plain_programs(plain) else self._whole_command(number, text, lines)
            if ranks:
                yield from self._for_ranks(number, ranks, text)
            else:
                yield number, text

    def _comment(self, number: int, text: str) -> Iterator[Line]:
        if number == 1 and (shebang := _SHEBANG.match(text)):
            self.file.shell = shebang[1] + shebang[2]
        elif number == 1 and text.startswith("#!") and not re.search(r"\b(mpirun-kit|mpiserial)\b", text):
            advice = "Write the lines for bash, and put anything else in scripts that they call"
            raise Refusal(f"has {brief(text, 80)}, but lines can run only in bash, ksh or zsh. {advice}", number)
        elif rule.SWARM.match(text):
            advice = "Give the farm -t, --memory and --module, ask for the rest in the job's card, and remove the line"
            raise Refusal(f"has {brief(text, 80)}, which is not followed. {advice}", number)
        elif directive := rule.DISBATCH.match(text):
            word, rest = directive[1].upper(), directive[2]
            if word == "PREFIX":
                self._prefix = rest
            elif word == "SUFFIX":
                self._suffix = rest
            elif word == "BARRIER" and rest.strip().upper() in ("", "CHECK"):
                yield number, f"{BARRIER} || exit 1" if rest.strip() else BARRIER
            else:
                advice = "Of disBatch's directives, PREFIX, SUFFIX and BARRIER are followed. Write the lines out"
                raise Refusal(f"has {brief(text, 80)}, which cannot be followed. {advice}", number)

    def _for_ranks(self, number: int, ranks: list[range], command: str) -> Iterator[Line]:
        self.file.for_ranks.add(number)
        self._extra += sum(map(len, ranks)) - 1
        if not all(ranks) or number + self._extra > MAX_LINES:
            raise Refusal(f"has a range of ranks that runs backwards, or past {MAX_LINES:,} commands", number)
        return ((number, text) for text in rule.for_each_rank(ranks, command))

    def _whole_command(self, number: int, text: str, lines: Iterator[Line]) -> str:
        """Join a line with the later ones that belong to it."""
        if "<<" in text and shells.default_shell() == shells.SH:
            raise Refusal("may start a here-document, and it takes bash to find its end. Use a script", number)
        taken = [text]
        if (shape := _DIGITS.sub("0", text)) not in self._whole_shapes:
            taken += [self._ahead.popleft()[1] for _ in range(self._lines_after(number, text, lines))]
            if len(taken) == 1 and len(self._whole_shapes) < _MOST_SHAPES:
                self._whole_shapes.add(shape)
        command = "\n".join(taken)
        if "<<" not in command and "'" not in command and "#" not in command:
            command = re.sub(r"(?s)\\(.)", lambda found: "" if found[1] == "\n" else found[0], command)
        return command if command.rstrip(" \t").endswith("\\") else command.rstrip(" \t")

    def _lines_after(self, number: int, text: str, lines: Iterator[Line]) -> int:
        """How many more the command has. Where the rest is at hand, the count is found by doubling and halving."""

        def first(count: int) -> list[str]:
            return [text, *(line for _, line in itertools.islice(self._ahead, count))]

        too_few, count = -1, 0
        while (parsed := self._parser.parse(tried := first(count))).complaint:
            if parsed.is_hopeless and not shells.is_default(self.file.shell):  # it may be of that other shell
                return count
            wanted = 2 * count + 1 if self._is_whole else count + 1
            if not parsed.is_hopeless and sum(map(len, tried)) <= MAX_LINE:
                self._ahead.extend(itertools.islice(lines, max(0, wanted - len(self._ahead))))
            if (
                len(self._ahead) <= count
                and tried[-1].endswith("\\")
                and not self._parser.parse([*tried, ""]).complaint
            ):
                return count
            if parsed.is_hopeless or len(self._ahead) <= count or sum(map(len, tried)) > MAX_LINE:
                raise Refusal(_why_not_whole(parsed.complaint, number, tried), number)
            too_few, count = count, min(wanted, len(self._ahead))
        while count - too_few > 1:
            middle = (too_few + count) // 2
            too_few, count = (middle, count) if self._parser.parse(first(middle)).complaint else (too_few, middle)
        if sum(map(len, first(count))) > MAX_LINE:
            raise Refusal(_TOO_LONG, number)
        return count


_TOO_LONG = f"starts a command that does not end within {MAX_LINE:,} characters. Put it in a script"


def _why_not_whole(complaint: str, number: int, lines: list[str]) -> str:
    if document := re.search(r"wanted `(.*)'", complaint):
        near = next((later for later, line in enumerate(lines, number) if line.strip() == document[1]), None)
        advice = f". Remove the spaces around it on line {near}" if near else f" within {MAX_LINE:,} characters"
        return f"starts a here-document, and no line {document[1]} ends it{advice}"
    if sum(map(len, lines)) > MAX_LINE:
        return _TOO_LONG
    return f"does not start a whole command. The shell says: {brief(complaint, 200)}"


def _problem(text: str) -> str:
    if "\0" in text:
        return "holds a NUL byte, so the file is UTF-16 or not text. Save it as UTF-8"
    if "\r" in text:
        return "holds a carriage return that does not end it. Save the file with LF or CRLF line ends"
    if len(text) > MAX_LINE:
        return f"is longer than {MAX_LINE:,} characters. Put it in a script"
    return f"is past the limit of {MAX_LINES:,} lines. Split the file"
