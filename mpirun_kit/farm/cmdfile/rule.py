"""Decides whether each line of a file is set-up, work or a wait, and refuses what would not mean the same side by side.

docs/command-files.md gives the rule. Pure.
"""

import enum
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from mpirun_kit.farm.cmdfile import background, dialects, setup_list
from mpirun_kit.farm.cmdfile.own_shells import OWN_SHELL, VARIABLE, OwnShells, Refusal
from mpirun_kit.farm.cmdfile.parsing import WRITE, Command, Parsed, parse
from mpirun_kit.farm.cmdfile.setup_list import SOURCING, is_change, own_commands
from mpirun_kit.process.shells import exported_functions
from mpirun_kit.shell_words import SHELL_WORDS, plain_programs

_OWN_NAME = re.compile(rb"BASH_SOURCE(\[0\])?(?!\[)")
_LONG_LOOP = re.compile(r"for +(?:\(\(|\w+ +in +(?:[^;\n]*[$`*{]|(?:[^\s;]+ +){3}[^\s;]))|while +(?:IFS=\S* +)?read ")
_LOOP_ADVICE = (
    "this loop runs as one line, on one slot. To spread its commands, write one on each line, as "
    "'for ...; do echo \"COMMAND\"; done > FILE' would."
)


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

    def __init__(self, environ: Mapping[str, str], sharing: Sharing, hidden: Collection[str] = ()) -> None:
        self._sharing, self._hidden = sharing, set(hidden)
        self._shells = OwnShells(environ, environ if sharing is Sharing.SETTINGS else ())
        self._functions: dict[str, str] = {}
        self._notable = set(setup_list.NOTABLE)  # programs that make a plain line worth parsing
        self._last_work = 0  # its number
        self._has_background = False
        self.learn(exported_functions(environ))

    def learn(self, functions: Mapping[str, str]) -> None:
        self._functions.update((name, text) for name, text in functions.items() if name not in setup_list.TOOLS)
        self._notable.update(functions)

    def meaning_of(self, number: int, text: str, is_for_ranks: bool) -> Meaning:
        """Judge the next line. Raises Refusal."""
        try:
            meaning = WORK if self._is_plain_work(text) else self._meaning_of(number, text, is_for_ranks)
        except RecursionError:
            raise Refusal("has quotations or substitutions nested too deeply. Put it in a script") from None
        if meaning.is_work:
            self._last_work = number
        return meaning

    def finish(self) -> None:
        """Raise Refusal for what only the whole file shows."""
        self._shells.finish(self._last_work)

    def _is_plain_work(self, text: str) -> bool:
        """Whether it is work that needs no parser, as most lines are. It may first enter a directory of its own."""
        if not (programs := plain_programs(text)) or ":::" in text or self._shells.concern(text):
            return False
        is_cd_for_work = programs[0] == "cd" and not setup_list.is_listed(programs[-1]) and "||" not in text
        names = VARIABLE.findall(text) if "$" in text else ()
        if names and any(name in self._hidden or dialects.NOTABLE_VARIABLE.fullmatch(name) for name in names):
            return False
        return self._notable.isdisjoint(programs[is_cd_for_work:])

    def _meaning_of(self, number: int, text: str, is_for_ranks: bool) -> Meaning:
        line = parse(text, self._functions)
        if problem := dialects.dialect_problem(text, line, self._shells.set_up):
            raise Refusal(problem)
        commands = [each for each in own_commands(line) if not each.place.is_apart and each.name != WRITE]
        names = [command.name for command in commands]
        if is_for_ranks or self._sharing is Sharing.NONE or self._is_work_for_mpiserial(line, names):
            return self._task(text, line)
        if "wait" in names and line.last_background < 0 and (meaning := self._wait(number, line, commands)):
            return meaning
        is_setup = setup_list.is_setup(line) or (
            "SECONDS" in line.needs & self._shells.set_up and line.calls == {"echo"}
        )
        if line.is_unclear and not is_setup and (not names or setup_list.may_hide_change(text, line)):
            raise Refusal("cannot be parsed far enough to tell set-up from work. If it is work, put it in a script")
        if is_setup and "!" in line.needs:  # such as pid=$!, which only a wait may name
            self._shells.note_variables(number, line)
            return Meaning(is_work=False)
        if names != ["exit"]:
            self._shells.check(number, text, line, is_setup)
        return self._setup(text, line) if is_setup else self._work(number, text, line, commands)

    def _is_work_for_mpiserial(self, line: Parsed, names: list[str]) -> bool:
        if self._sharing is not Sharing.SETTINGS:
            return False
        changes = {command.name for command in own_commands(line) if is_change(command)}
        return changes == {"exit"} or (not SOURCING.isdisjoint(names) and (len(names) > 1 or not changes))

    def _setup(self, text: str, line: Parsed) -> Meaning:
        may_redirect = self._sharing is Sharing.SHELL and not self._last_work
        if line.redirected and not (may_redirect and line.redirected <= {"1", "2"}):
            raise Refusal(
                "redirects the shell's own streams, which is followed only for a farm's output and errors, and only "
                "before the first work. Redirect each line, or use --logs"
            )
        for name in sorted(line.needs & {"MPIRUN_KIT_LINE", "MPIRUN_KIT_SLOT"}):
            raise Refusal(f"only changes the shell, and so has no {name}. Name that in the commands themselves")
        for _, action, *events in (each.words for each in line.commands if each.name == "trap" and each.words[2:]):
            if action != "-" and not {event.upper() for event in events} <= {"EXIT", "0", "ERR"}:
                raise Refusal(f"sets a trap for a signal, but {OWN_SHELL}. Set it on those, or trap only EXIT")
            if events != ["ERR"]:
                self._shells.needed_at_exit = parse(f"eval {action}", self._functions | line.functions).needs
        aliases = (word.partition("=") for each in line.commands if each.name == "alias" for word in each.words[1:])
        self.learn({name: f"() {{ eval {value}\n}}" for name, _, value in aliases if value})
        self.learn({name: _with_own_name(body, parse(body, {})) or body for name, body in line.functions.items()})
        self._shells.note_setup(line)
        self._hidden -= line.assigns
        return Meaning(is_work=False, setup=line, text=_with_own_name(text, line))

    def _work(self, number: int, text: str, line: Parsed, commands: list[Command]) -> Meaning:
        for name in sorted(line.needs & self._hidden):
            raise Refusal(
                f"names ${name}, which describes the whole job and is not given to a line. "
                "Copy it to another variable on a line of its own"
            )
        self._shells.note_variables(number, line)
        self._shells.note_work(number, commands)
        self._notable.update(line.functions)
        meaning = self._task(text, line)
        waits = any(each.words == ("wait",) for each in commands)
        if waits and (self._has_background or line.last_background < 0):  # for other lines too
            is_last = commands[-1].name == "wait"
            meaning = meaning._replace(waits_before=not is_last, waits_after=is_last or self._has_background)
        self._has_background = background.leaves_work(line) or (self._has_background and not waits)
        return meaning._replace(
            is_guard=any(command.name in ("exit", "eval", *SOURCING) for command in commands),
            advice=_LOOP_ADVICE if _LONG_LOOP.match(text) and not line.calls <= SHELL_WORDS else "",
        )

    def _wait(self, number: int, line: Parsed, commands: list[Command]) -> Meaning | None:
        """Judge a wait for other lines, on one that starts nothing in the background. Return None if it works too."""
        self._shells.note_wait()
        others = [each for each in own_commands(line) if each.name != "wait" and not each.place.fallback]
        if all(each.name in ("=", "exit", "[", "[[", "test", "true") for each in others):
            self._shells.note_variables(number, line)
            self._has_background = False
            return Meaning(is_work=False, waits_before=True, is_guard=any(each.name == "exit" for each in commands))
        if any(command.name == "wait" and command.words[1:] for command in commands):
            raise Refusal("waits for another line's process as it does other work. Give the wait a line of its own")
        return None

    def _task(self, text: str, line: Parsed) -> Meaning:
        if renamed := _with_own_name(text, line):
            text, line = renamed, parse(renamed, self._functions)
        waiting = background.waiting_for_background(text, line)
        if background.starts_daemon(line, is_certain=True):
            return Meaning(text=text, daemon_text=text)
        return Meaning(text=waiting, daemon_text=text if background.starts_daemon(line, is_certain=False) else None)


def _with_own_name(text: str, line: Parsed) -> str:
    """The line with $0 for its BASH_SOURCE, which is empty since no file is read, or nothing if it has none."""
    if not line.own_names:
        return ""
    source = text.encode("utf-8", "surrogateescape")
    renamed = _OWN_NAME.sub(lambda found: b"0" if found.start() in line.own_names else found[0], source)
    return renamed.decode("utf-8", "surrogateescape")
