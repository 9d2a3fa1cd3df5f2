"""The list of commands that make a line set-up, as docs/command-files.md gives it, and what follows from it. Pure."""

import re

from mpirun_kit.farm.cmdfile.parsing import WRITE, Command, Parsed


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


ASSIGNING = _words("= declare getopts let mapfile read readarray readonly typeset unset")
LASTING = _words("alias cd deactivate eval exec export ml module popd pushd set shift shopt trap ulimit umask unalias")
SOURCING = _words(". source")
TOOLS = _words("conda mamba micromamba ml module spack")  # functions that count by their words, and not by their bodies
_ACTIVATING = _words("activate deactivate load unload")
_TESTS_AND_MESSAGES = _words("[ [[ test true false : type which hash echo printf pwd date return break continue")
_QUESTIONS = _words("cmp egrep fgrep grep")
_TESTS = _QUESTIONS | _words("[ [[ test false type which let read unalias")
FILE_TOOLS = _words("cat chmod cp env grep ln ls mkdir mv rm touch uname")  # which hardly need a setting
NOTABLE = ASSIGNING | LASTING | SOURCING | TOOLS | _words("builtin command exit local wait setenv foreach")
# Two lists for what stands inside $(...): programs that use no file, and those that only read files.
_PRINTING = _words("basename date dirname echo expr hostname id mktemp nproc printf pwd seq tr uname whoami")
_READING = _PRINTING - {"mktemp"} | _words("cat cut head ls readlink realpath tail wc")
_EXPORTED = re.compile(r"\w+(=|$)")
_FILE_TEST = re.compile(r"\s-(?:[b-hkprsuwxGLNOS]|nt|ot|ef)\s")


def is_change(command: Command) -> bool:
    """Whether it changes its shell, or ends it."""
    name, *arguments = command.words
    if name in SOURCING or name == "exec":
        return len(arguments) == (name in SOURCING)
    if name in ASSIGNING or name in LASTING or name == "exit":
        return True
    return not _ACTIVATING.isdisjoint(arguments[:2]) if name in TOOLS else command.words[:2] == ("printf", "-v")


def is_listed(name: str) -> bool:
    return name in _TESTS_AND_MESSAGES or name in NOTABLE


def _is_listed(command: Command) -> bool:
    return command.name in _TESTS_AND_MESSAGES or is_change(command) or command.words[:2] == ("command", "-v")


def own_commands(line: Parsed) -> list[Command]:
    return [command for command in line.commands if not command.place.is_substituted]


def _without_report_of_failure(commands: list[Command]) -> list[Command]:
    """Drop what follows a last ``||``, if a change comes before that or if it ends by exiting with a failure."""
    start = max((at + 1 for at, command in enumerate(commands) if not command.place.fallback), default=0)
    if start == len(commands):
        return commands
    if start and is_change(commands[start - 1]):
        return commands[:start]
    last = commands[-1]
    if last.name == "exit" and last.words[1:] not in ((), ("0",), ("$?",)):
        return [*commands[: [each.place.fallback for each in commands].index(last.place.fallback)], last]
    return commands


def is_failing_exit(command: Command) -> bool:
    return command.name == "exit" and bool(re.fullmatch("[1-9][0-9]*", "".join(command.words[1:])))


def ends_file_on_test(commands: list[Command]) -> bool:
    """Whether they exit after a test, as ``if [ -f done ]; then ...; exit; fi`` does."""
    last = commands[-1]
    is_exit = last.name == "exit" and last.words[1:] != ("$?",) and not (last.place.fallback or last.place.is_apart)
    return is_exit and last.place.is_conditional and commands[0].name in ("[", "[[", "test")


def is_setup(line: Parsed) -> bool:
    commands = _without_report_of_failure(own_commands(line))
    changes = [at for at, command in enumerate(commands) if is_change(command) and not command.place.is_apart]
    if not changes or line.last_background >= 0:
        return False
    is_guard = ends_file_on_test(commands)
    if is_guard and is_failing_exit(commands[-1]):
        return True
    lasting = [at for at in changes if commands[at].name != "exit"]
    for at, command in enumerate(commands):
        if command.name == WRITE:
            is_allowed = is_guard or at - 1 in changes
        elif command.name == "mkdir":  # after a cd it may be all the work of a line for cfp
            is_allowed = bool(lasting) and (at < lasting[-1] or line.calls.isdisjoint(("cd", "pushd")))
        else:
            is_allowed = _is_listed(command) or (command.name in _QUESTIONS and at < (lasting or changes)[-1])
        if not is_allowed:
            return False
    reports_on_work = not is_change(commands[-1]) and commands[-1].name != WRITE
    runs_programs = any(each.place.is_substituted and not _only_prints(each) for each in line.commands)
    return not (reports_on_work and (runs_programs or any(name.startswith("MPIRUN_KIT_") for name in line.needs)))


def may_hide_change(text: str, line: Parsed) -> bool:
    """Whether the parser has passed over what looks like one."""
    first_words = set(
        re.findall(r"(?m)(?:^|[;&)]|then|else|do)[ \t]*([a-z]+)\b", text.partition("\n")[0] if "<<" in text else text)
    )
    return bool(first_words & (LASTING | SOURCING | {"exit"}) - line.calls)


def runs_scripts(line: Parsed) -> bool:
    """Whether only the shell can tell which functions there are after it."""
    return not line.calls.isdisjoint((*SOURCING, *TOOLS, "eval", "unset"))


def only_assigns(line: Parsed) -> bool:
    """Whether it can change only its directory, and variables that are among its words."""
    exported = (word for each in line.commands if each.name == "export" for word in each.words[1:])
    is_direct = not (line.functions or line.is_unclear or any(each.place.callers for each in line.commands))
    names = {command.name for command in own_commands(line)}
    return is_direct and names <= {"=", "export", "cd", "mkdir", "exit"} and all(map(_EXPORTED.match, exported))


def may_be_false(line: Parsed) -> bool:
    """Whether a status other than 0 may be only that of a test."""
    return any(each.name in _TESTS or each.words[:2] == ("command", "-v") for each in line.commands)


def _only_prints(command: Command) -> bool:
    """Whether it uses no file. A filter uses none if it has no more words than its options and its script."""
    operands = [word for word in command.words[1:] if word[:1] != "-"]
    if command.name in ("awk", "cut", "sed"):
        return len(operands) <= (command.name != "cut") and "-f" not in command.words
    if command.name == "date":
        return not any(re.match("-[fr]|--(file|ref)", word) for word in command.words)
    return command.name in _PRINTING or command.name in ("=", "cd")


def looks_at_files(line: Parsed) -> bool:
    """Whether a set-up line may depend on the files of the work before it, apart from a directory that it enters."""
    for command in line.commands:
        if command.name in ("[", "[[", "test"):
            if _FILE_TEST.search(" ".join(command.words)):
                return True
        elif command.name in (*SOURCING, "eval", "type", "which") or not (
            _is_listed(command) or _only_prints(command) or command.name == "mkdir"
        ):
            return True
    return line.reads_files


def first_unsafe(line: Parsed) -> str:
    """A command of a set-up line that may change a file, if there is one. A dry run passes over mkdir and trap."""
    for command in line.commands:
        if command.name in ("mkdir", "trap") and not line.calls.isdisjoint(("builtin", "command")):
            return command.name
        is_harmless = _is_listed(command) or command.name in _READING | _QUESTIONS | {"mkdir"}
        saves_modules = command.name in TOOLS and not {"save", "s", "saverm", "disable"}.isdisjoint(command.words)
        if command.name in ("eval", "alias", "exec", *SOURCING) or saves_modules or not is_harmless:
            return "a redirect" if command.name == WRITE else " ".join(command.words)
    return "text that cannot be parsed" * line.is_unclear
