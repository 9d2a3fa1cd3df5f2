"""Each line of work has a shell of its own. This finds the later lines that would miss what it changed there. Pure."""

import collections
import re
from collections.abc import Collection

from mpirun_kit.farm.cmdfile import setup_list
from mpirun_kit.farm.cmdfile.parsing import Command, Parsed
from mpirun_kit.farm.cmdfile.setup_list import ASSIGNING, SOURCING, is_change
from mpirun_kit.units import brief

OWN_SHELL = "each line of work has a shell of its own"
VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")
_WORD = re.compile(r"[A-Za-z_]\w*")
_PID_WORD = re.compile(r"""(>>? *|mkdir +(?:-p +)?|touch +)?"?([^\s;&|<>"]*\$\$[^\s;&|<>"]*)""")
_DIRECTORIES = ("cd", "pushd", "popd")
_ENDINGS = {"EXIT", "ERR", "0"}
_SOURCED_AS_WORK = (
    "sources a script as work, since it gives arguments or runs other commands, so later lines would not get what the "
    "script sets. If they need that, source it on a line of its own, with any arguments given by 'set --' before. "
    "If not, put the line in parentheses"
)
_FOR_ITSELF = (
    f"does work and has {{}}, which would not hold for later lines, since {OWN_SHELL}. If they need that, give it a "
    "line of its own. If not, put the line in parentheses"
)
_ENDS_FILE = f"does work and may end the file without a failure, but {OWN_SHELL}. Give the test and the exit a line"


class Refusal(Exception):
    """A line is refused. ``problem`` ends the sentence. ``number`` is needed unless that line is being judged."""

    def __init__(self, problem: str, number: int = 0) -> None:
        self.problem, self.number = problem, number


class OwnShells:
    """Raises Refusal for a line that needs another's shell. Lines may share a variable that is ``inherited``."""

    def __init__(self, environ: Collection[str], inherited: Collection[str]) -> None:
        self._environ, self._inherited = environ, inherited
        self.set_up: set[str] = set()  # variables
        self.needed_at_exit: set[str] = set()
        self._private: dict[str, int] = {}  # variables and functions that a line of work has set, with its number
        self._exported: set[str] = set()  # among those
        self._defaulted: set[str] = set()  # among those, the ones that were only extended or given a default
        self._named_by_pid: dict[str, int] = {}  # words with $$ for files that a line has made, with its number
        self._makers: dict[str, set[int]] = collections.defaultdict(set)  # of changes that may be for later lines
        self._due: Refusal | None = None  # if any line follows
        self._due_at_wait: Refusal | None = None
        self._open_job = 0  # the number of a line that ended by sourcing a script

    def concern(self, text: str) -> bool:
        """Whether a plain line needs to be checked."""
        if self._due or self._open_job:
            return True
        return bool(self._private) and not self._private.keys().isdisjoint(_WORD.findall(text))

    def check(self, number: int, text: str, line: Parsed, is_setup: bool) -> None:
        if self._due:
            raise self._due
        if self._open_job and not is_setup and line.calls.isdisjoint(SOURCING):
            raise Refusal(_SOURCED_AS_WORK, self._open_job)
        for name in sorted(line.needs & {"?", "_", "PIPESTATUS"}):
            raise Refusal(f"asks for ${name}, but the command before it may still be running. Put both on one line")
        if "!" in line.needs:
            raise Refusal(f"names $!, but {OWN_SHELL}. Put it on the line that starts that work")
        for name in () if is_setup else sorted(line.needs & self.set_up & {"RANDOM", "SECONDS"}):
            raise Refusal(f"names ${name}, which the file has set going, but {OWN_SHELL}. Copy it on a line of its own")
        for name in sorted(self._used_by(line) & self._private.keys()):
            if name not in self._inherited or name in self.set_up:
                raise Refusal(
                    f"names {name}, which line {self._private[name]} sets as it does other work, but {OWN_SHELL}. "
                    f"Set {name} on a line of its own, or put both commands on one line"
                )
        for making, word in (named := _PID_WORD.findall(text) if "$$" in text else []):
            if word in self._named_by_pid and not making and [each for _, each in named].count(word) == 1:
                raise Refusal(
                    f"names {word}, as line {self._named_by_pid[word]} does, but {OWN_SHELL} and so another $$. "
                    "Set a variable to that name on a line of its own"
                )
        self._named_by_pid.update((word, number) for making, word in named if making and not is_setup)

    def _used_by(self, line: Parsed) -> set[str]:
        quoted = VARIABLE.findall(" ".join(word for command in line.commands for word in command.words))
        quoted += (word for command in line.commands if command.name == "printenv" for word in command.words)
        used = line.needs - (line.extends & self._defaulted)
        used |= self._exported.intersection(quoted) - line.sets - line.exports
        if not line.calls.isdisjoint(SOURCING):  # which may use any of the file's variables
            used |= self.set_up - line.assigns
        return used | (line.calls - line.functions.keys())

    def note_setup(self, line: Parsed) -> None:
        for name in (*line.assigns, *line.functions):
            self._private.pop(name, None)
            self._exported.discard(name)
        self.set_up |= line.assigns | (line.needs & {"SECONDS"})

    def note_variables(self, number: int, line: Parsed) -> None:
        """Remember what a line that is not set-up has set."""
        for name in sorted(line.assigns & self.needed_at_exit):
            raise Refusal(
                f"sets {name} as it does work, so the EXIT trap would not see it. Give that a line of its own"
            )
        self._private.update(dict.fromkeys((*line.assigns, *line.exports - self.set_up, *line.functions), number))
        self._exported |= line.exports | {name for name in line.assigns if name in self._environ}
        self._defaulted = (self._defaulted - line.assigns) | (line.assigns & line.extends)

    def note_work(self, number: int, commands: list[Command]) -> None:
        """Remember the changes that later lines might count on. ``commands`` are those of the line's own shell."""
        if any(
            each.words == ("exit", "0") or (each.words == ("exit",) and not each.place.fallback) for each in commands
        ):
            self._due_at_wait = self._due_at_wait or Refusal(_ENDS_FILE, number)
        if commands and setup_list.ends_file_on_test(commands):
            self._due = Refusal(_ENDS_FILE, number)
        main = [each for each in commands if each.name != "exit" and (is_change(each) or not each.place.fallback)]
        if main and main[-1].name in SOURCING and main[-1].words[1:]:
            self._open_job = number
        elif main and _is_for_later(main[-1], main[:-1]):
            self._due = Refusal(_FOR_ITSELF.format(brief(" ".join(main[-1].words), 60)), number)
        for at in reversed(range(len(main))):  # the changes that nothing on the line itself makes use of
            name, *words = (command := main[at]).words
            if name == "trap" and _ENDINGS.isdisjoint(words):  # a signal may come at any later command
                continue
            if name in SOURCING or (name not in _DIRECTORIES and _is_for_later(command, main[:at])):
                self._makers[" ".join([name, *words[:1]]).partition("=")[0]].add(number)
            elif not (setup_list.is_listed(name) or name in setup_list.FILE_TOOLS) or _prints_variable(command):
                break

    def note_wait(self) -> None:
        self._due, self._open_job = self._due or self._due_at_wait, 0

    def finish(self, last_work: int) -> None:
        """Refuse a change that one line alone makes, which may be for the rest. One that several make is their own."""
        for change, (number, *others) in self._makers.items():
            if not others and number < last_work:
                raise Refusal(_SOURCED_AS_WORK if change.split()[0] in SOURCING else _FOR_ITSELF.format(change), number)


def _prints_variable(command: Command) -> bool:
    return command.name in ("echo", "printf") and "$" in "".join(command.words)


def _is_for_later(command: Command, before: list[Command]) -> bool:
    """Whether it makes a lasting change that neither undoes an earlier one of its line nor only notes a status."""
    text = " ".join(command.words)
    if not is_change(command) or command.name in ASSIGNING or "$?" in text or re.match(r"printf |set [-+][xv]+$", text):
        return False
    kinds = _DIRECTORIES if command.name in _DIRECTORIES else () if command.name == "export" else (command.name,)
    return not any(each.name in kinds for each in before)
