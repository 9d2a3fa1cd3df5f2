"""What a command of a file does: work, a change of the shell, or a wait. Pure.

Commands run side by side, each in a shell of its own. So what a line of work changes in its shell ends with that line.
"""

import enum
import os.path
import re
from collections.abc import Mapping
from typing import NamedTuple

from mpirun_kit.farm.cmdfile.outline import Outline, Simple, outline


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
_AIDS = _words("echo printf pwd mkdir exit return")
_ACTIVATING = _words("conda mamba micromamba spack")
SPECIAL = _DECLARING | _LASTING | _ACTIVATING | _words("exec exit wait deactivate")  # first words that are not work
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[[^]]*\])?\+?=")
_ARITHMETIC_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)\s*(?:[-+*/%]?=(?!=)|\+\+|--)")
_HARMLESS_TARGET = re.compile(r"/dev/(null|stderr|stdout)|[0-9-]")
_SELF_CONTAINED = re.compile(r"\s*(printf|echo|date|basename|dirname|pwd|seq|expr|hostname|uname|mktemp)\b[^<|;&*?]*")
_DAEMON = _words("nohup setsid disown Xvfb")
_KILLING = _words("kill killall pkill")
_DEEPEST_CALL = 5
Functions = Mapping[str, str]  # the definition of each


def program_words(command: Simple) -> list[str]:
    """Without the assignments in front."""
    first = next((at for at, word in enumerate(command.words) if not _ASSIGNMENT.match(word)), len(command.words))
    words = command.words[first:]
    return words[1:] if words[:1] in (["builtin"], ["command"]) and words[1:] and words[1] in SPECIAL else words


def assigned_by(command: Simple) -> set[str]:
    words = program_words(command)
    if not words:
        return {found[1] for word in command.words if (found := _ASSIGNMENT.match(word))}
    if words[0] == "let" or any(word.startswith("((") for word in words[:2]):
        return set(_ARITHMETIC_ASSIGNMENT.findall(" ".join(words)))
    named = words[1:2] if words[0] in ("for", "select") else words[1:] if words[0] in _DECLARING else []
    named = words[2:3] if words[:2] == ["printf", "-v"] else named
    return {found[0] for word in named if (found := re.match(r"[A-Za-z_]\w*", word))}


def effect_of(command: Simple, functions: Functions, depth: int = 0) -> Effect:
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
    if name in _TESTS or (name in _AIDS and words[:2] != ["printf", "-v"]) or not command.words:
        return Effect.WORK if writes else Effect.AID if name in _AIDS else Effect.TEST
    if name == "eval":  # as of what a tool prints for the purpose
        return Effect.CHANGE if arguments and re.match(r'"?(\$\(|`)', arguments[0]) else Effect.WORK
    if name == "exec":
        return Effect.WORK if arguments else Effect.CHANGE
    if name in _ACTIVATING:
        return Effect.CHANGE if {"activate", "deactivate", "load", "unload"} & set(arguments[:2]) else Effect.WORK
    if not words or name in SPECIAL or name == "printf":
        return Effect.CHANGE
    if name in functions and depth < _DEEPEST_CALL and _only_changes(functions[name], functions, depth):
        return Effect.CHANGE
    return Effect.WORK


def _only_changes(definition: str, functions: Functions, depth: int) -> bool:
    body = [each for each in outline(definition.partition("()")[2]).commands if each.words[:1] != ["local"]]
    effects = {effect_of(command, functions, depth + 1) for command in body}
    return Effect.CHANGE in effects and effects.isdisjoint((Effect.WORK, Effect.WAIT))


class Effects(NamedTuple):
    """A command's outline, and the effect of each simple command that it runs."""

    outline: Outline
    steps: list[tuple[Simple, Effect]]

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
        """Whether it only changes the shell."""
        if not self.kinds.isdisjoint((Effect.WORK, Effect.WAIT)):
            return False
        last = self._last
        return bool(self.outline.functions) if last is None else last[1] is Effect.CHANGE

    @property
    def assigned(self) -> set[str]:
        return {name for command, _ in self.steps for name in assigned_by(command)}

    @property
    def leaves_assigned(self) -> set[str]:
        """The variables and functions that bash would have after it."""
        own = (command for command, _ in self.steps if not command.is_apart)
        return {name for command in own for name in assigned_by(command)}.union(self.outline.functions)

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
        return text if words[0] in _LASTING and not (is_for_itself or may_be_work or "$?" in text) else ""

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
        return any(name in _TESTS or name == "let" or name.startswith("((") for name in self.names)

    @property
    def starts_daemon(self) -> bool:
        return any(os.path.basename(name) in _DAEMON for name in self.names)

    @property
    def records_pid(self) -> bool:
        """As in ``server & echo $! > server.pid``."""
        commands = (command for command, _ in self.steps if command.redirects)
        return any(word.strip('"') in ("$!", "${!}") for command in commands for word in command.words)

    @property
    def kills(self) -> bool:
        traps = (" ".join(command.words) for command, _ in self.steps if command.words[:1] == ["trap"])
        return not _KILLING.isdisjoint(self.names) or any("kill" in text for text in traps)


def effects_of(text: str, functions: Functions) -> Effects:
    found = outline(text)
    steps = [(command, effect_of(command, functions)) for command in found.commands if not command.is_in_function]
    return Effects(found, steps)
