"""The commands that a line runs, the variables that it uses and sets, and the list of those that are set-up. Pure.

It follows the functions that the line calls, and the text of an ``eval``.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

WRITE = ">"  # stands for a redirect to a file, among the commands
_NAME = re.compile(r"[A-Za-z_]\w*")
_BASE = re.compile(rb"\b\d+#(?=\$)")  # as in $((10#$hour)), which the parser does not know
_ARITHMETIC = re.compile(r"(\+\+|--)?\b([A-Za-z_]\w*)(?:\[[^]]*\])?\s*(\+\+|--|(?:[-+*/%&|^]|<<|>>)?=(?!=))?")
_NO_FILE = re.compile(r"/dev/(null|stderr|stdout)|[0-9]+-?|-|>\(.*", re.DOTALL)
_APART = frozenset({"subshell", "pipeline", "command_substitution", "process_substitution"})
_KEYWORD_COMMANDS = frozenset({"declaration_command", "unset_command", "test_command"})
_NAMING = ("read", "mapfile", "readarray", "getopts", "export", "declare", "typeset", "local", "readonly", "unset")


class Position(NamedTuple):
    """Where a command stands."""

    is_apart: bool = False  # in a subshell
    is_substituted: bool = False
    is_conditional: bool = False
    fallback: int = 0  # a number for the || that it follows
    callers: tuple[str, ...] = ()


class Command(NamedTuple):
    """A command's words as written, without the assignments in front. An assignment alone has the one word ``=``."""

    words: tuple[str, ...]
    place: Position

    @property
    def name(self) -> str:
        return self.words[0]


@dataclass
class Parsed:
    """What a line holds. Positions are in its bytes."""

    commands: list[Command] = field(default_factory=list)
    needs: set[str] = field(default_factory=set)  # variables that it uses before it has set them
    extends: set[str] = field(default_factory=set)  # those among them that it only adds to, or gives a default
    sets: set[str] = field(default_factory=set)
    assigns: set[str] = field(default_factory=set)  # those among them that a later line would see under bash
    exports: set[str] = field(default_factory=set)
    functions: dict[str, str] = field(default_factory=dict)  # that it defines
    calls: set[str] = field(default_factory=set)
    backgrounds: list[int] = field(default_factory=list)  # the position after each & of its own text and shell
    last_background: int = -1  # how many commands come before the last &, in a function or not
    own_names: list[int] = field(default_factory=list)  # the position of each BASH_SOURCE that means its file
    redirected: set[str] = field(default_factory=set)  # descriptors that it sets with exec
    reads_files: bool = False  # by a redirect or a pattern
    feeds_process: bool = False  # by >(...)
    is_unclear: bool = False  # the parser has passed over some of it


@functools.cache
def _parser() -> Parser:
    import tree_sitter
    import tree_sitter_bash

    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))


def _tree(text: str) -> Node:
    source = _BASE.sub(lambda base: b" " * len(base[0]), text.encode("utf-8", "surrogateescape"))
    return _parser().parse(source + b"\n").root_node


_tree_of_function = functools.lru_cache(maxsize=256)(_tree)


def _text(node: Node | None) -> str:
    return (node.text or b"").decode("utf-8", "surrogateescape") if node else ""


def parse(text: str, functions: Mapping[str, str]) -> Parsed:
    """Parse a line, and the ``functions`` that it calls. Raises RecursionError if it is nested too deeply."""
    walk = _Walk(functions)
    walk.visit(_tree(text), Position())
    return walk.found


class _Walk:
    """Goes through a line in the order in which bash would."""

    def __init__(self, functions: Mapping[str, str]) -> None:
        self.found = Parsed()
        self._functions = functions
        self._known: set[str] = set()  # variables that it has set
        self._local: set[str] = set()
        self._followed: set[tuple[str, Position]] = set()

    def visit(self, node: Node, place: Position) -> None:
        kind, found = node.type, self.found
        if kind in ("word", "extglob_pattern", "regex"):
            found.reads_files |= kind == "word" and bool(re.search(r"[*?[]", _text(node)))
        elif kind in ("variable_name", "special_variable_name"):
            self._use(node, place)
        elif kind == "command" or kind in _KEYWORD_COMMANDS:
            self._command(node, place)
        elif kind == "variable_assignment":
            self._assignment(node, place)
            found.commands.append(Command(("=",), place))
        elif kind == "function_definition":
            found.functions[_text(node.child_by_field_name("name"))] = _text(node)
            (body := _Walk({})).visit(node.children[-1], Position())
            found.own_names += [] if place.callers else body.found.own_names
            found.commands.append(Command(("=",), place))
        elif kind == "file_redirect":
            self._redirect(node, place)
        elif kind == "arithmetic_expansion" or (kind == "compound_statement" and node.children[0].type == "(("):
            self._arithmetic(node, place)
        else:
            self._children(node, place)

    def _children(self, node: Node, place: Position) -> None:
        kind, found, children = node.type, self.found, node.children
        found.is_unclear |= kind == "ERROR"
        if kind in _APART:
            found.feeds_process |= children[0].type == ">("
            place = place._replace(is_apart=True, is_substituted=place.is_substituted or "substitution" in kind)
        elif kind in ("if_statement", "case_statement"):
            place = place._replace(is_conditional=True)
        elif kind == "for_statement":
            self._assign(_text(node.child_by_field_name("variable")), place)
        elif kind == "c_style_for_statement":
            self._calculate(_text(node).partition("))")[0][3:], place)
        elif kind == "subscript":
            self._calculate(_text(node.child_by_field_name("index")), place)
        for child, following in zip(children, [*children[1:], None], strict=False):
            if following is not None and following.type == "&" and kind != "binary_expression":
                self.visit(child, place._replace(is_apart=True))
                self._known.add("!")
                if not place.is_apart:
                    found.last_background = len(found.commands)
                    found.backgrounds += [] if place.callers else [following.end_byte]
            elif child.is_named:
                self.visit(child, place)
            elif child.type == "&&":
                place = place._replace(is_conditional=True)
            elif child.type == "||" and kind != "binary_expression":
                place = place._replace(fallback=len(found.commands))
            elif kind == "expansion" and child.type in (":=", "=", ":?", "?"):
                name = _text(children[1])
                if child.type[-1] == "=":
                    found.extends.add(name)
                    self._assign(name, place)
                found.commands.append(Command(("=",) if child.type[-1] == "=" else ("exit", "1"), place))

    def _use(self, node: Node, place: Position) -> None:
        name = _text(node)
        if name == "BASH_SOURCE" and not place.callers:
            self.found.own_names.append(node.start_byte)
        elif name not in self._known and not (name in ("?", "_", "PIPESTATUS") and self.found.commands):
            self.found.needs.add(name)

    def _assign(self, name: str, place: Position) -> None:
        self._known.add(name)
        self.found.sets.add(name)
        if not (place.is_apart or name in self._local):
            self.found.assigns.add(name)

    def _assignment(self, node: Node, place: Position) -> None:
        target, sign, *value = node.children
        name = _text(target).partition("[")[0]
        if sign.type == "+=" or target.type == "subscript":
            self.found.needs |= {name} - self._known
        if (
            name.endswith("PATH")
            or "$!" in _text(node)
            or re.match(rf'"?\$\{{{name}:?-', _text(node).partition("=")[2])
        ):
            self.found.extends.add(name)
        for each in (*value, *target.children[1:]):
            self.visit(each, place)
        self._assign(name, place)

    def _arithmetic(self, node: Node, place: Position) -> None:
        pending = list(node.children)
        while pending:
            if (each := pending.pop()).type in ("command_substitution", "simple_expansion", "expansion"):
                self.visit(each, place)
            else:
                pending += each.children
        assigns = self._calculate(re.sub(r"\$\([^(][^)]*\)", "", _text(node)), place)
        if node.type != "arithmetic_expansion":
            self.found.commands.append(Command(("let",) if assigns else ("test",), place))

    def _calculate(self, expression: str, place: Position) -> bool:
        """Return whether it assigns."""
        terms = _ARITHMETIC.findall(expression)
        set_first = {
            name for _, name, sign in terms[:1] if sign == "=" and len(re.findall(rf"\b{name}\b", expression)) == 1
        }
        set_first |= {name for _, name, sign in terms if sign == "=" and ";" in expression}
        self.found.needs |= {name for _, name, _ in terms} - self._known - set_first
        for name in (assigned := [name for before, name, sign in terms if before or sign]):
            self._assign(name, place)
        return bool(assigned)

    def _redirect(self, node: Node, place: Position) -> None:
        self._children(node, place)
        number, sign = re.findall(r"^(\d*)([&<>|]+)", _text(node))[0] if node.child_count else ("", "")
        if self.found.commands and self.found.commands[-1].words == ("exec",):
            self.found.redirected.add(number or ("1" if ">" in sign else "0"))
        if sign == "<":
            self.found.reads_files = True
        elif not _NO_FILE.fullmatch(_text(node.child_by_field_name("destination"))):
            self.found.commands.append(Command((WRITE,), place))

    def _command(self, node: Node, place: Position) -> None:
        children = [each for each in node.children if not each.type.endswith("_redirect") and _text(each)]
        first = next((at for at, each in enumerate(children) if each.type != "variable_assignment"), len(children))
        words = [_text(each).lstrip("\\") for each in children[first:]] or ["="]
        while words[0] in ("builtin", "command", "time") and words[1:] and words[1][:1] != "-":
            self.found.calls.add(words.pop(0))
        name, known = words[0], set(self._known)
        if name == "local" or (name in ("declare", "typeset") and place.callers and "-g" not in words):
            self._local.update(named := [each[0] for word in words[1:] if (each := _NAME.match(word))])
            self._known.update(word for word in words[1:] if word in named)
            words = ["true"]
        for at, child in enumerate(children):
            if child.type == "variable_assignment":
                self._assignment(child, place._replace(is_apart=True) if at < first < len(children) else place)
            elif child.type != "variable_name":
                self.visit(child, place)
        for word in words[2:3] if words[:2] == ["printf", "-v"] else words[1:] if words[0] in _NAMING else ():
            if (named_here := _NAME.match(word.strip("\"'"))) and not (name == "export" and word == named_here[0]):
                self._assign(named_here[0], place)
            if named_here and name == "export" and not place.is_apart:
                self.found.exports.add(named_here[0])
        if name == "let":
            self._calculate(" ".join(words[1:]), place)
        self._call(tuple(words), place)
        if first and name != "=":  # those in front are for this command alone
            self._known = known | (self._known & self.found.assigns)
        for redirect in (each for each in node.children if each.type.endswith("_redirect")):
            self.visit(redirect, place)

    def _call(self, words: tuple[str, ...], place: Position) -> None:
        name = words[0]
        self.found.calls.add(name)
        inner = place._replace(callers=(*place.callers, name))
        text = " ".join(re.sub(r"""(?s)^(['"])(.*)\1$""", r"\2", word) for word in words[1:]) if name == "eval" else ""
        if text and not re.match(r"\$\(|`|[\w${}]+=\S*$", text):
            self.visit(_tree(text), inner)
        elif name in place.callers or not (definition := self.found.functions.get(name) or self._functions.get(name)):
            self.found.commands.append(Command(words, place))
        elif (name, place._replace(callers=())) not in self._followed:
            self._followed.add((name, place._replace(callers=())))
            whole = _tree_of_function(name + definition if definition.startswith("()") else definition).children[0]
            outer, start = set(self._local), len(self.found.commands)
            for part in whole.children[2:]:
                self.visit(part, inner)
            self._known -= self._local - outer
            self._local = outer
            if len(self.found.commands) == start:
                self.found.commands.append(Command(("true",), place))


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
