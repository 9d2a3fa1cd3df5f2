"""What a command of a file does: work, a change of the shell, or a wait. Pure.

Commands run side by side, each in a shell of its own. So what a line of work changes in its shell ends with that line.
"""

import enum
import functools
import os.path
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from mpirun_kit.farm.cmdfile.outline import ASSIGNMENT, DEFAULT, Outline, Simple, outline


class Effect(enum.Enum):
    """Of a simple command."""

    WORK = "it may do anything"
    CHANGE = "it changes the shell"
    TEST = "it only gives a status"
    AID = "it may go with a change: a message, a directory to enter, or an exit with an error"
    WAIT = "it waits for work in the background"


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_DECLARING = _words("declare export local readonly typeset unset read mapfile readarray let for select getopts")
_DIRECTORIES = _words("cd pushd popd")
_READING = _words("source . eval")
_LASTING = _DIRECTORIES | _READING | _words("export module ml set shopt umask ulimit alias unalias trap shift")
_TESTS = _words("test [ [[ true false : for select")
_QUESTIONS = _words("cmp egrep fgrep grep type which")  # are tests too, where they print nothing
_MESSAGES = _words("date echo printf pwd")
_AIDS = _MESSAGES | _words("mkdir exit return")
_ACTIVATING = _words("conda mamba micromamba spack")
SPECIAL = _DECLARING | _LASTING | _ACTIVATING | _words("exec exit wait deactivate")  # first words that are not work
_ARITHMETIC_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)\s*(?:[-+*/%]?=(?!=)|\+\+|--)")
_ARITHMETIC = re.compile(r"\(\((.*?)\)\)")
_HARMLESS_TARGET = re.compile(r"/dev/(null|stderr|stdout)|[0-9-]")
_SELF_CONTAINED = re.compile(r"\s*(printf|echo|date|basename|dirname|pwd|seq|expr|hostname|uname|mktemp)\b[^<|;&*?]*")
_DETACHING = _words("nohup setsid")
_DAEMON = _words("disown Xvfb")
_KILLS = re.compile(r"""(^|/|[;&|'"] *)(p?kill|killall)\b(?! -0)""")
_DEEPEST_CALL = 5
_MOST_STEPS = 2000  # after which a function's call is taken as work
Functions = Mapping[str, str]  # the definition of each


def program_words(command: Simple) -> list[str]:
    """Without the assignments in front."""
    first = next((at for at, word in enumerate(command.words) if not ASSIGNMENT.match(word)), len(command.words))
    words = command.words[first:]
    return words[1:] if words[:1] in (["builtin"], ["command"]) and words[1:] and words[1] in SPECIAL else words


def _unquoted(command: Simple) -> str:
    """Its words and the targets of its redirects, without what is in single quotes."""
    return re.sub(r"'[^']*'", "", " ".join(command.words_and_targets))


def counted_by(command: Simple) -> set[str]:
    """The variables that it changes as its words are expanded, as in ``$((n++))``."""
    return set(_ARITHMETIC_ASSIGNMENT.findall(" ".join(_ARITHMETIC.findall(_unquoted(command)))))


def in_arithmetic(command: Simple) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w*", " ".join(_ARITHMETIC.findall(_unquoted(command)))))


def assigned_by(command: Simple) -> set[str]:
    return _assigned_outright(command).union(counted_by(command), DEFAULT.findall(_unquoted(command)))


def _assigned_outright(command: Simple) -> set[str]:
    words = program_words(command)
    if not words:
        return {found[1] for word in command.words if (found := ASSIGNMENT.match(word))}
    if words[0] == "let" or any(word.startswith("((") for word in words[:2]):
        return set(_ARITHMETIC_ASSIGNMENT.findall(" ".join(words)))
    named = words[1:2] if words[0] in ("for", "select") else words[1:] if words[0] in _DECLARING else []
    named = words[2:3] if words[:2] == ["printf", "-v"] else named
    return {found[0] for word in named if (found := re.match(r"[A-Za-z_]\w*", word))}


def effect_of(command: Simple) -> Effect:
    words = program_words(command)
    name = words[0] if words else ""
    arguments = words[1:]
    writes = any(">" in sign and not _HARMLESS_TARGET.fullmatch(target) for sign, target in command.redirects)
    if command.is_apart:
        return Effect.WORK
    if name == "wait":
        return Effect.WAIT
    if name.startswith("(("):
        return Effect.CHANGE if assigned_by(command) else Effect.TEST
    if name in ("exit", "return") and arguments in ([], ["0"], ["$?"]) and command.follows != "||":
        return Effect.CHANGE if name == "exit" else Effect.AID
    if name == "exit" and arguments == ["0"]:
        return Effect.CHANGE
    if name == ":" and not writes and assigned_by(command):
        return Effect.CHANGE
    if name in _QUESTIONS or words[:2] == ["command", "-v"]:
        is_quiet = any(re.fullmatch(r"-\w*[qs]\w*", word) for word in arguments) or bool(command.redirects)
        return Effect.TEST if is_quiet and not writes else Effect.WORK
    if name in _TESTS or (name in _AIDS and words[:2] != ["printf", "-v"]) or not command.words:
        return Effect.WORK if writes else Effect.AID if name in _AIDS else Effect.TEST
    if name == "eval":  # as of what a tool prints for the purpose
        is_change = re.fullmatch(r"""["']?(\$\(.*|`.*|export [^;&|]*|[\w${}]+=[^;&| ]*)""", " ".join(arguments))
        return Effect.CHANGE if is_change else Effect.WORK
    if name == "exec":
        return Effect.WORK if arguments else Effect.CHANGE
    if name in _ACTIVATING:
        return Effect.CHANGE if {"activate", "deactivate", "load", "unload"} & set(arguments[:2]) else Effect.WORK
    if not words or name in SPECIAL or name == "printf":
        return Effect.CHANGE
    return Effect.WORK


class Effects(NamedTuple):
    """A command's outline, and the effect of each simple command that it runs, those of its functions included.

    ``hides_background`` says that one of those functions, or an ``eval``, has an ``&``.
    """

    outline: Outline
    steps: list[tuple[Simple, Effect]]
    local_names: set[str]  # variables of its functions
    hides_background: bool

    @property
    def kinds(self) -> set[Effect]:
        return {effect for _, effect in self.steps}

    @property
    def names(self) -> list[str]:
        """The first word of each step."""
        return [next(iter(program_words(command)), "") for command, _ in self.steps]

    @property
    def _last(self) -> tuple[Simple, Effect] | None:
        """The last step that is not there in case another fails."""
        handlers = False
        last = None
        for command, effect in self.steps:
            handlers = effect is not Effect.CHANGE and (handlers or command.follows == "||")
            if not handlers and command.words and not (effect is Effect.AID and command.words[0] == "exit"):
                last = command, effect
        return last

    @property
    def is_setup(self) -> bool:
        """Whether it only changes the shell, and perhaps says so."""
        if not {effect for _, effect in self._without_last_resort}.isdisjoint((Effect.WORK, Effect.WAIT)):
            return False
        if (last := self._last) is None:
            return bool(self.outline.functions)
        if last[1] is Effect.CHANGE:
            return True
        is_for_this_line = any(each.name.startswith("MPIRUN_KIT_") for each in self.outline.parameters)
        ends_in_message = next(iter(program_words(last[0])), "") in _MESSAGES
        hides_work = not all(map(_SELF_CONTAINED.fullmatch, self.outline.substitutions))
        return ends_in_message and not (_LASTING.isdisjoint(self.names) or is_for_this_line or hides_work)

    @property
    def _without_last_resort(self) -> list[tuple[Simple, Effect]]:
        """In ``cd work || err_exit``, what follows the change only reports its failure."""
        first = next((at for at, (command, _) in enumerate(self.steps) if command.follows == "||"), 0)
        is_after_change = first > 0 and self.steps[first - 1][1] is Effect.CHANGE
        rest = [command for command, _ in self.steps[first + 1 :] if not command.function]
        return self.steps[:first] if is_after_change and not rest and self.names[first - 1] else self.steps

    @property
    def assigned(self) -> set[str]:
        return {name for command, _ in self.steps for name in assigned_by(command)}

    @property
    def leaves_assigned(self) -> set[str]:
        """The variables and functions that bash would have after it."""
        own = (command for command, _ in self.steps if not command.is_apart)
        assigned = {name for command in own for name in assigned_by(command)} - self.local_names
        return assigned.union(self.outline.functions)

    @property
    def assigned_for_later(self) -> set[str]:
        """What it assigns last, so that only a later line could use it."""
        last = self._last
        return assigned_by(last[0]) - self.local_names if last is not None and last[1] is Effect.CHANGE else set()

    @property
    def reads_settings(self) -> bool:
        return not _READING.isdisjoint(self.names)

    @property
    def pointless_change(self) -> str:
        """The last step of a line of work, if it makes a change that could only be meant for later lines."""
        last = self._last
        if last is None or last[1] is not Effect.CHANGE or not (words := program_words(last[0])):
            return ""
        is_undone = words[0] in _DIRECTORIES and sum(name in _DIRECTORIES for name in self.names) > 1
        is_for_itself = is_undone or (words[0] != "export" and self.names.count(words[0]) > 1)
        may_be_work = words[0] in _READING and not re.search(r"env|activate|rc$|profile|conf|setup|module", words[-1])
        text = " ".join(words)
        is_harmless = is_for_itself or may_be_work or "$?" in text or re.fullmatch(r"set [-+][xv]+", text)
        return text if words[0] in _LASTING and not is_harmless else ""

    @property
    def looks_at_files(self) -> bool:
        """Of a change: whether it may depend on what the commands before it make."""
        if not all(map(_SELF_CONTAINED.fullmatch, self.outline.substitutions)) or re.search(r"[*?]", self.outline.bare):
            return True
        harmless = (_DECLARING | _LASTING | _AIDS | {"", "true", ":"}) - _READING
        reads = any("<" in sign for command, _ in self.steps for sign, _ in command.redirects)
        is_glob = any(re.search(r"=\(.*[*?]", word) for command, _ in self.steps for word in command.words)
        return reads or is_glob or any(name not in harmless and not name.startswith("((") for name in self.names)

    @property
    def directories(self) -> list[str]:
        """The last part of each name that it enters."""
        entered = [words for command, _ in self.steps if (words := program_words(command))[:1] in (["cd"], ["pushd"])]
        names = (os.path.basename(words[-1].strip("'\"").rstrip("/")) for words in entered if words[1:])
        return [name for name in names if name not in ("", ".", "..", "-")]

    @property
    def may_be_false(self) -> bool:
        """Whether a status other than 0 may be only that of a test."""
        return any(name in _TESTS | _QUESTIONS or name == "let" or name.startswith("((") for name in self.names)

    @property
    def starts_daemon(self) -> bool:
        return any(os.path.basename(name) in _DAEMON for name in self.names)

    @property
    def may_start_daemon(self) -> bool:
        """As with ``nohup``, or in ``server & echo $! > server.pid``."""
        if any(os.path.basename(name) in _DETACHING for name in self.names):
            return True
        commands = (command for command, _ in self.steps if command.redirects)
        return any(word.strip('"') in ("$!", "${!}") for command in commands for word in command.words)

    @property
    def kills(self) -> bool:
        """``kill -0`` only asks whether a process lives."""
        commands = (program_words(command) for command, _ in self.steps)
        return any(_KILLS.search(" ".join(words if words[:1] == ["trap"] else words[:2])) for words in commands)


def effects_of(text: str, functions: Functions) -> Effects:
    found = outline(text)
    steps: list[tuple[Simple, Effect]] = []
    local_names: set[str] = set()
    with_background: list[Simple] = []

    def follow(commands: Iterable[Simple], depth: int) -> None:
        for command in commands:
            name, *arguments = program_words(command) or [""]
            if name == "eval" and re.search(r"(?<![&>])&(?![&>])", " ".join(arguments)):
                with_background.append(command)
            if name == "local" and depth:
                local_names.update(assigned_by(command))
            elif name not in functions or command.is_apart or depth == _DEEPEST_CALL or len(steps) > _MOST_STEPS:
                steps.append((command, effect_of(command)))
            else:
                body = _outline_of_function(name, functions[name])
                if name in body.functions_with_background:
                    with_background.append(command)
                call = replace(command, words=["true"])  # which has its redirects
                steps.append((call, effect_of(call)))
                follow((each for each in body.commands if each.function == name), depth + 1)

    follow((command for command in found.commands if not command.function), 0)
    return Effects(found, steps, local_names, bool(with_background))


@functools.lru_cache(maxsize=256)
def _outline_of_function(name: str, definition: str) -> Outline:
    """An exported function's definition lacks its name."""
    return outline(name + definition if definition.startswith("()") else definition)
