"""Decides what each command of a file becomes, so that the file does what bash would, or says why it cannot. Pure."""

import enum
import re
from collections.abc import Mapping
from typing import NamedTuple

from mpirun_kit.farm.cmdfile import dialects
from mpirun_kit.farm.cmdfile.effects import (
    SPECIAL,
    Effect,
    Effects,
    counted_by,
    effects_of,
    in_arithmetic,
    program_words,
)
from mpirun_kit.process.shells import exported_functions
from mpirun_kit.units import brief

_KEYWORDS = "! if then elif else fi for while until do done case esac select function time coproc"
_BRACED_NAME = re.compile(r"\$\{([A-Za-z_]\w*)\}")
_PLAINLY_QUOTED = re.compile(r"""'[^']*'|"[^"\\`({]*\"""")
_UNUSUAL = re.compile(r"""[\\'"`(){}#]|<<|\$[^A-Za-z]|(?<![&>])&(?![&>])|[|&<>]\s*$|;;|:::""")
_FIRST_WORD = re.compile(r"(?:^|[;|&])\s*([^\s;|&<>]*)")
_OF_ANOTHER_LINE = re.compile(r"\$[?!0$]|\$\{?_\b|BASH_SOURCE|PIPESTATUS")
_OWN_SHELL = "each command has a shell of its own"


class Unrunnable(Exception):
    """The end of a sentence about a line."""


class Meaning(NamedTuple):
    """What becomes of a command. It may have a barrier before or after it, and may be nothing but that."""

    is_task: bool = True
    is_setup: bool = False
    waits_before: bool = False
    waits_after: bool = False
    stops_at_failure: bool = False  # its barrier lets no later line start if an earlier one has failed
    has_background: bool = False  # work that the line does not itself wait for
    may_be_daemon: bool = False  # so that only a later wait makes it wait
    starts_daemon: bool = False
    feeds_process: bool = False  # by >(...)
    names_its_file: bool = False


PLAIN_TASK = Meaning()


class Sharing(enum.Enum):
    """What the lines of a file share."""

    SHELL = "all that a script's lines would"
    SETTINGS = "the same, but no line ends the file, and a line that does more than source a script is work"
    NONE = "each line is a task, as a rank's is"


def _is_work_under_mpiserial(effects: Effects) -> bool:
    is_lone_source = len(effects.steps) == 1 and len(program_words(effects.steps[0][0])) == 2
    return effects.names == ["exit"] or (not {".", "source"}.isdisjoint(effects.names) and not is_lone_source)


class Interpreter:
    """Goes through one file's commands in order."""

    def __init__(self, environ: Mapping[str, str], sharing: Sharing) -> None:
        self._environ = environ
        self._sharing = sharing
        self._functions = exported_functions(environ)
        self._special = {*SPECIAL, *_KEYWORDS.split(), *self._functions, "[["}
        self._set_up: set[str] = set()  # variables
        self._private: dict[str, int] = {}  # variables and functions that a line of work has set, with its number
        self._private_functions: set[str] = set()
        self._meant_for_later: set[str] = set()  # among those, the ones that their own line made no use of
        self._named_by_pid: dict[str, int] = {}  # words with $$ for files that a line has made, with its number
        self._has_background = False
        self._pointless: tuple[int, str] | None = None

    def is_simple(self, text: str) -> bool:
        """Whether the line is a whole command, and only does work. Most are, and need no more than this."""
        if self._pointless:
            return False
        if "$" in text:
            if self._private or _OF_ANOTHER_LINE.search(text) or dialects.THEIR_VARIABLE.search(text):
                return False
            text = _BRACED_NAME.sub(r"$\1", text)
        bare = _PLAINLY_QUOTED.sub("_", text) if "'" in text or '"' in text else text
        if _UNUSUAL.search(bare):
            return False
        first_words = _FIRST_WORD.findall(bare)
        return not any(word in self._special or word in self._private or "=" in word for word in first_words)

    def meaning_of(self, number: int, text: str, is_for_ranks: bool) -> Meaning:
        try:
            effects = effects_of(text, self._functions)
        except RecursionError:
            raise Unrunnable("has quotations or substitutions nested too deeply. Put it in a script") from None
        if problem := dialects.problem(text, effects, self._set_up):
            raise Unrunnable(problem)
        if is_for_ranks or self._sharing is Sharing.NONE:
            return self._task(effects)
        if self._sharing is Sharing.SETTINGS and _is_work_under_mpiserial(effects):
            return self._task(effects)
        if self._pointless and effects.names != ["exit"]:
            line, change = self._pointless
            raise Unrunnable(
                f"follows line {line}, which does work and then ends with {brief(change, 60)}. That would not hold "
                f"here, since {_OWN_SHELL}. Give that change a line of its own"
            )
        if Effect.WAIT in effects.kinds and not effects.outline.backgrounds and not effects.hides_background:
            return self._wait(number, effects)
        if effects.is_setup and any(each.name == "!" for each in effects.outline.parameters):
            self._private.update(dict.fromkeys(effects.assigned, number))  # such as pid=$!, which only a wait may name
            return Meaning(is_task=False)
        if effects.names != ["exit"]:
            self._refuse_what_is_not_shared(effects)
        self._refuse_file_of_other_pid(number, effects)
        return self._setup(effects, text) if effects.is_setup else self._work(number, effects)

    def _refuse_what_is_not_shared(self, effects: Effects) -> None:
        found = effects.outline
        own = effects.assigned.union(found.functions)
        for parameter in found.parameters:
            if parameter.name in ("?", "_", "PIPESTATUS") and not parameter.commands_before:
                raise Unrunnable(
                    f"asks for ${parameter.name}, but the command before it may still be running. Put both on one line"
                )
            if parameter.name == "!" and not found.backgrounds:
                raise Unrunnable(f"names $!, but {_OWN_SHELL}. Put it on the line that starts that work")
            if parameter.name == "BASH_SOURCE":
                raise Unrunnable("names BASH_SOURCE, which is empty here. Use $0")
        own -= {name for command, _ in effects.steps[:1] for name in counted_by(command)}
        needed = (each.name for each in found.parameters if not each.has_default or each.name in self._meant_for_later)
        counted = (name for command, _ in effects.steps for name in in_arithmetic(command))
        used = [] if effects.reads_settings else [*needed, *counted]
        for name in (*used, *self._private_functions.intersection(effects.names)):
            is_inherited = name in self._environ and name not in self._set_up and name not in self._meant_for_later
            if name in self._private and name not in own and not is_inherited:
                raise Unrunnable(
                    f"names {name}, which line {self._private[name]} sets as it does other work, but {_OWN_SHELL}. "
                    f"Set {name} on a line of its own, or put both commands on one line"
                )

    def _refuse_file_of_other_pid(self, number: int, effects: Effects) -> None:
        """Each line has a ``$$`` of its own, which serves for its own scratch files."""
        made: set[str] = set()
        text = " ".join(word for command, _ in effects.steps for word in command.words_and_targets)
        for command, _ in effects.steps:
            made.update(target for sign, target in command.redirects if ">" in sign)
            made.update(command.words[1:] if command.words[:1] in (["mkdir"], ["touch"]) else ())
            for word in command.words_and_targets:
                if word in self._named_by_pid and word not in made and text.count(word) == 1:
                    raise Unrunnable(
                        f"names {word}, as line {self._named_by_pid[word]} does, but {_OWN_SHELL} and so another $$. "
                        "Set a variable to that name on a line of its own"
                    )
        if not effects.is_setup:
            self._named_by_pid.update((word, number) for word in made if "$$" in word)

    def _setup(self, effects: Effects, text: str) -> Meaning:
        for command, _ in effects.steps:
            words = program_words(command)
            if words == ["exec"]:
                raise Unrunnable("redirects the shell's own streams. Redirect the farm's, or use --logs")
            if words[:1] == ["trap"] and not set(words[2:]) <= {"EXIT", "0"}:
                raise Unrunnable(f"sets a trap that other lines would not have, since {_OWN_SHELL}. Set it on those")
        if own := re.search(r"\$\{?(MPIRUN_KIT_(?:LINE|SLOT))", text if not effects.outline.functions else ""):
            raise Unrunnable(f"only changes the shell, and so has no {own[1]}. Name that in the commands themselves")
        for name in effects.leaves_assigned:
            self._private.pop(name, None)
            self._meant_for_later.discard(name)
            self._set_up.add(name)
        self._functions.update(dict.fromkeys(effects.outline.functions, text))
        self._special.update(effects.outline.functions)
        return Meaning(is_task=False, is_setup=True)

    def _work(self, number: int, effects: Effects) -> Meaning:
        self._private.update(dict.fromkeys(effects.leaves_assigned, number))
        self._private_functions.update(effects.outline.functions)
        self._meant_for_later |= effects.assigned_for_later
        if change := effects.pointless_change:
            self._pointless = number, change
        waits_for_all = any(program_words(command) == ["wait"] and not command.is_apart for command, _ in effects.steps)
        meaning = self._task(effects)
        if waits_for_all and self._has_background:
            is_last = effects.names[-1] == "wait"
            meaning = meaning._replace(waits_before=not is_last, waits_after=True)
        self._has_background = meaning.has_background or (self._has_background and not waits_for_all)
        return meaning

    def _wait(self, number: int, effects: Effects) -> Meaning:
        """The line starts nothing in the background, so it waits for other lines."""
        waits = [program_words(command) for command, effect in effects.steps if effect is Effect.WAIT]
        does_more = Effect.WORK in effects.kinds or any(
            effect is Effect.AID and command.follows != "||" and command.words[0] != "exit"
            for command, effect in effects.steps
        )
        if not does_more:
            if change := effects.pointless_change:
                self._pointless = number, change
            self._private.update(dict.fromkeys(effects.leaves_assigned, number))
            self._has_background = False
            return Meaning(is_task=False, waits_before=True, stops_at_failure="exit" in effects.names)
        if any(words[1:] for words in waits):
            raise Unrunnable("waits for another line's process as it does other work. Give the wait a line of its own")
        self._refuse_what_is_not_shared(effects)
        meaning = self._work(number, effects)
        return meaning._replace(waits_before=True) if effects.names[0] == "wait" else meaning

    def _task(self, effects: Effects) -> Meaning:
        found = effects.outline
        has_wait = any(program_words(command)[:1] == ["wait"] for command, _ in effects.steps)
        leaves_work = found.ends_in_background or (bool(found.backgrounds or effects.hides_background) and not has_wait)
        return Meaning(
            has_background=leaves_work and not effects.starts_daemon,
            may_be_daemon=leaves_work and not effects.starts_daemon and effects.may_start_daemon,
            starts_daemon=leaves_work and effects.starts_daemon,
            feeds_process=">(" in found.bare and not effects.starts_daemon,
            names_its_file=any(parameter.name == "0" for parameter in found.parameters),
        )
