"""Decides whether each line of a file is set-up, work or a wait, and refuses what would not mean the same side by side.

docs/command-files.md gives the rule. Pure.
"""

import collections
import enum
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from mpirun_kit.errors import InvalidValue
from mpirun_kit.farm.cmdfile import background, dialects, setup_list
from mpirun_kit.farm.cmdfile.parsing import WRITE, Command, Parsed, parse
from mpirun_kit.farm.cmdfile.setup_list import LASTING, SOURCING, is_change, own_commands
from mpirun_kit.process.shells import exported_functions
from mpirun_kit.shell_words import SHELL_WORDS, plain_programs
from mpirun_kit.units import brief

_OWN_SHELL = "each line of work has a shell of its own"
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")
_WORD = re.compile(r"(?<![\w./-])([A-Za-z_]\w*)(?![\w./=-])")
_PID_WORD = re.compile(r"""(>>? *|mkdir +(?:-p +)?|touch +)?"?([^\s;&|<>"]*\$\$[^\s;&|<>"]*)""")
_OWN_NAME = re.compile(rb"BASH_SOURCE(\[0\])?(?!\[)")
_LONG_LOOP = re.compile(r"for +(?:\(\(|\w+ +in +(?:[^;\n]*[$`*{]|(?:[^\s;]+ +){3}[^\s;]))|while +(?:IFS=\S* +)?read ")
_DIRECTORIES = ("cd", "pushd", "popd")


class Sharing(enum.Enum):
    """What the lines of a file share."""

    SHELL = "all that a script's lines would"
    SETTINGS = "the same, but no line ends the file, and a line that does more than source a script is work"
    NONE = "each line is work, as a rank's is"


class Meaning(NamedTuple):
    """What becomes of a line. It may have a barrier before or after it, and may be nothing but that."""

    is_work: bool = True
    setup: Parsed | None = None
    text: str = ""  # for the shell, if that differs
    waits_before: bool = False
    waits_after: bool = False
    is_guard: bool = False  # its failure, or for a wait an earlier line's, stops what comes after the next wait
    daemon_text: str | None = None  # in place of the text, if it has what is taken for a daemon unless a wait follows
    advice: str = ""


WORK = Meaning()


class Rule:
    """Goes through one file's lines in order. ``hidden`` are the farm's variables that lines of work do not get."""

    def __init__(self, file: str, environ: Mapping[str, str], sharing: Sharing, hidden: Collection[str] = ()) -> None:
        self._file, self._environ, self._sharing, self._hidden = file, environ, sharing, set(hidden)
        self._functions: dict[str, str] = {}
        self._notable = set(setup_list.NOTABLE)  # first words that make a plain line worth parsing
        self.learn(exported_functions(environ))
        self._number = 0
        self._set_up: set[str] = set()  # variables
        self._private: dict[str, int] = {}  # variables and functions that a line of work has set, with its number
        self._exported: set[str] = set()  # among those
        self._defaulted: set[str] = set()  # among those, the ones that were only extended or given a default
        self._needed_at_exit: set[str] = set()
        self._named_by_pid: dict[str, int] = {}  # words with $$ for files that a line has made, with its number
        self._lost_change: tuple[int, str] | None = None  # with which a line of work has ended
        self._scripts: dict[str, list[int]] = collections.defaultdict(list)  # the lines that end by sourcing each
        self._open_job = self._early_exit = self._last_work = 0  # numbers of lines
        self._has_background = self._has_waited_since_exit = False

    def learn(self, functions: Mapping[str, str]) -> None:
        self._functions.update((name, text) for name, text in functions.items() if name not in setup_list.TOOLS)
        self._notable.update(functions)

    def _refusal(self, problem: str, number: int = 0) -> InvalidValue:
        return InvalidValue(f"{self._file}, line {number or self._number} {problem}.")

    def meaning_of(self, number: int, text: str, is_for_ranks: bool = False) -> Meaning:
        """Raises InvalidValue."""
        self._number = number
        if (programs := plain_programs(text)) and self._only_works(text, programs) and self._names_nothing(text):
            self._last_work = number
            return WORK
        try:
            line = parse(text, self._functions)
        except RecursionError:
            raise self._refusal("has quotations or substitutions nested too deeply. Put it in a script") from None
        if problem := dialects.problem(text, line, self._set_up):
            raise self._refusal(problem)
        commands = [each for each in own_commands(line) if not each.place.is_apart and each.name != WRITE]
        names = [command.name for command in commands]
        if is_for_ranks or self._sharing is Sharing.NONE or self._is_work_for_mpiserial(line, names):
            return self._task(text, line)
        if "wait" in names and line.last_background < 0 and (meaning := self._wait(line, commands)):
            return meaning
        is_setup = setup_list.is_setup(line)
        if line.is_unclear and not is_setup and (not names or setup_list.may_hide_change(text, line)):
            raise self._refusal(
                "cannot be parsed far enough to tell set-up from work. If it is work, put it in a script"
            )
        if names != ["exit"]:
            self._refuse_after_lost_change(is_job=is_setup or not SOURCING.isdisjoint(names))
            if is_setup and "!" in line.needs:  # such as pid=$!, which only a wait may name
                self._private.update(dict.fromkeys(line.assigns, number))
                return Meaning(is_work=False)
            self._refuse_what_is_not_shared(text, line, is_setup)
        return self._setup(text, line) if is_setup else self._line_of_work(text, line, commands)

    def _only_works(self, text: str, programs: list[str]) -> bool:
        """Of a plain line, which may first enter a directory of its own."""
        is_cd_for_work = programs[0] == "cd" and not setup_list.is_listed(programs[-1]) and "||" not in text
        return self._notable.isdisjoint(programs[is_cd_for_work:])

    def _names_nothing(self, text: str) -> bool:
        """Whether a plain line is free of all that the rest of this class looks for."""
        if self._lost_change or self._open_job or self._has_waited_since_exit or ":::" in text:
            return False
        if self._private and not self._private.keys().isdisjoint(_WORD.findall(text) + _VARIABLE.findall(text)):
            return False
        names = _VARIABLE.findall(text) if "$" in text else ()
        return not any(name in self._hidden or dialects.NOTABLE_VARIABLE.fullmatch(name) for name in names)

    def _is_work_for_mpiserial(self, line: Parsed, names: list[str]) -> bool:
        if self._sharing is not Sharing.SETTINGS:
            return False
        changes = {command.name for command in own_commands(line) if is_change(command)}
        return changes == {"exit"} or (not SOURCING.isdisjoint(names) and (len(names) > 1 or not changes))

    def _refuse_after_lost_change(self, is_job: bool) -> None:
        if self._lost_change:
            number, change = self._lost_change
            raise self._refusal(
                f"follows line {number}, which does work and then ends with {brief(change, 60)}. That would not hold "
                f"here, since {_OWN_SHELL}. Give that change a line of its own"
            )
        if self._open_job and not is_job:
            raise self._sourcing_refusal(self._open_job)
        if self._has_waited_since_exit:
            advice = "Have it leave a file, and test for that after the wait"
            raise self._refusal(
                f"does work and may end the file with exit 0, but {_OWN_SHELL}. {advice}", self._early_exit
            )

    def _sourcing_refusal(self, number: int) -> InvalidValue:
        return self._refusal(
            "sources a script as work, since it gives arguments or runs other commands, so later lines would not get "
            "what the script sets. If they need that, source it on a line of its own, with any arguments given by "
            "'set --' before. If not, put the line in parentheses",
            number,
        )

    def finish(self) -> None:
        """A script that several lines source is a job. One that a single line sources may hold settings."""
        for numbers in self._scripts.values():
            if len(numbers) == 1 and numbers[0] < self._last_work:
                raise self._sourcing_refusal(numbers[0])

    def _refuse_what_is_not_shared(self, text: str, line: Parsed, is_setup: bool) -> None:
        for name in sorted(line.needs & {"?", "_", "PIPESTATUS"}):
            raise self._refusal(
                f"asks for ${name}, but the command before it may still be running. Put both on one line"
            )
        if "!" in line.needs:
            raise self._refusal(f"names $!, but {_OWN_SHELL}. Put it on the line that starts that work")
        for name in () if is_setup else sorted(line.needs & self._hidden - self._set_up):
            raise self._refusal(
                f"names ${name}, which describes the whole job and is not given to a line. "
                "Copy it to another variable on a line of its own"
            )
        if "RANDOM" in line.needs & self._set_up and not is_setup:
            raise self._refusal(
                f"names $RANDOM, which the file has seeded, but {_OWN_SHELL}. Draw it on a line of its own"
            )
        words = _WORD.findall(" ".join(word for command in line.commands for word in command.words))
        from_environment = self._exported.intersection(words) - line.sets - line.exports
        used = (line.needs - (line.extends & self._defaulted)) | from_environment | (line.calls - line.functions.keys())
        if not line.calls.isdisjoint(SOURCING):  # which may use any of the file's variables
            used |= self._set_up - line.assigns
        for name in sorted(used & self._private.keys()):
            if not (self._sharing is Sharing.SETTINGS and name in self._environ and name not in self._set_up):
                raise self._refusal(
                    f"names {name}, which line {self._private[name]} sets as it does other work, but {_OWN_SHELL}. "
                    f"Set {name} on a line of its own, or put both commands on one line"
                )
        for making, word in (named := _PID_WORD.findall(text) if "$$" in text else []):
            if word in self._named_by_pid and not making and [each for _, each in named].count(word) == 1:
                raise self._refusal(
                    f"names {word}, as line {self._named_by_pid[word]} does, but {_OWN_SHELL} and so another $$. "
                    "Set a variable to that name on a line of its own"
                )
        self._named_by_pid.update((word, self._number) for making, word in named if making and not is_setup)

    def _setup(self, text: str, line: Parsed) -> Meaning:
        if line.redirected and (
            self._last_work or not line.redirected <= {"1", "2"} or self._sharing is not Sharing.SHELL
        ):
            raise self._refusal(
                "redirects the shell's own streams, which is followed only for a farm's output and errors, and only "
                "before the first work. Redirect each line, or use --logs"
            )
        for name in sorted(line.needs & {"MPIRUN_KIT_LINE", "MPIRUN_KIT_SLOT"}):
            raise self._refusal(f"only changes the shell, and so has no {name}. Name that in the commands themselves")
        for _, action, *events in (each.words for each in line.commands if each.name == "trap" and each.words[2:]):
            if action != "-" and not {event.upper() for event in events} <= {"EXIT", "0", "ERR"}:
                raise self._refusal(f"sets a trap for a signal, but {_OWN_SHELL}. Set it on those, or trap only EXIT")
            if "ERR" not in events or len(events) > 1:
                self._needed_at_exit = parse(f"eval {action}", self._functions | line.functions).needs
        for name in (*line.assigns, *line.functions):
            self._private.pop(name, None)
            self._exported.discard(name)
        self._set_up |= line.assigns
        self._hidden -= line.assigns
        self.learn({name: _with_own_name(body, parse(body, {})) or body for name, body in line.functions.items()})
        return Meaning(is_work=False, setup=line, text=_with_own_name(text, line))

    def _line_of_work(self, text: str, line: Parsed, commands: list[Command]) -> Meaning:
        for name in sorted(line.assigns & self._needed_at_exit):
            raise self._refusal(
                f"sets {name} as it does work, so the EXIT trap would not see it. Give that a line of its own"
            )
        self._private.update(
            dict.fromkeys((*line.assigns, *line.exports - self._set_up, *line.functions), self._number)
        )
        self._notable.update(line.functions)
        self._exported |= line.exports | (line.assigns & self._environ.keys())
        self._defaulted = (self._defaulted - line.assigns) | (line.assigns & line.extends)
        self._note_ending(commands)
        waits = [at for at, each in enumerate(line.commands) if each.words == ("wait",) and not each.place.is_apart]
        meaning = self._task(text, line)
        if waits and (self._has_background or line.last_background < 0):  # for other lines too
            is_last = commands[-1].name == "wait"
            meaning = meaning._replace(waits_before=not is_last, waits_after=is_last or self._has_background)
        self._has_background = background.leaves_work(line) or (self._has_background and not waits)
        if any(command.words == ("exit", "0") for command in commands):
            self._early_exit = self._early_exit or self._number
        if _LONG_LOOP.match(text) and not line.calls <= SHELL_WORDS:
            advice = "this loop runs as one line, on one slot. To spread its commands, write one on each line"
            meaning = meaning._replace(advice=f"{advice}, as 'for ...; do echo \"COMMAND\"; done > FILE' would.")
        return meaning._replace(is_guard=any(command.name in ("exit", "eval", *SOURCING) for command in commands))

    def _note_ending(self, commands: list[Command]) -> None:
        """A change at the end of a line could only be meant for later lines, unless it undoes one of that line's."""
        main = [each for each in commands if each.name != "exit" and (is_change(each) or not each.place.fallback)]
        if not main:
            return
        *before, last = main
        text = " ".join(last.words)
        earlier = {"cd" if each.name in _DIRECTORIES else each.name for each in before} - {"export"}
        is_undoing = ("cd" if last.name in _DIRECTORIES else last.name) in earlier or re.fullmatch(
            r"set [-+][xv]+", text
        )
        if last.name in SOURCING and last.words[1:]:
            self._open_job = self._number
            self._scripts[last.words[1]].append(self._number)
        elif is_change(last) and last.name in LASTING | setup_list.TOOLS and not is_undoing and "$?" not in text:
            self._lost_change = self._number, text

    def _wait(self, line: Parsed, commands: list[Command]) -> Meaning | None:
        """The line starts nothing in the background, so it waits for other lines. Return None if it does work too."""
        self._has_waited_since_exit, self._open_job = bool(self._early_exit), 0
        others = [each for each in own_commands(line) if each.name != "wait" and not each.place.fallback]
        if all(each.name in ("=", "exit", "[", "[[", "test", "true") for each in others):
            self._private.update(dict.fromkeys(line.assigns, self._number))
            self._has_background = False
            return Meaning(is_work=False, waits_before=True, is_guard=any(each.name == "exit" for each in commands))
        if any(command.name == "wait" and command.words[1:] for command in commands):
            raise self._refusal(
                "waits for another line's process as it does other work. Give the wait a line of its own"
            )
        return None

    def _task(self, text: str, line: Parsed) -> Meaning:
        self._last_work = self._number
        if renamed := _with_own_name(text, line):
            text, line = renamed, parse(renamed, self._functions)
        waiting = background.waiting(text, line)
        if background.starts_daemon(line, is_certain=True):
            return Meaning(text=text, daemon_text=text)
        return Meaning(text=waiting, daemon_text=text if background.starts_daemon(line, is_certain=False) else None)


def _with_own_name(text: str, line: Parsed) -> str:
    """A line is not read from its file, so its BASH_SOURCE would be empty. Return nothing if it has none."""
    if not line.own_names:
        return ""
    source = text.encode("utf-8", "surrogateescape")
    renamed = _OWN_NAME.sub(lambda found: b"0" if found.start() in line.own_names else found[0], source)
    return renamed.decode("utf-8", "surrogateescape")
