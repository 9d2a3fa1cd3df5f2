"""The simple commands in a piece of shell text that the shell has found whole. Pure."""

import re
from dataclasses import dataclass, field

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[[^]]*\])?\+?=(.*)", re.DOTALL)
DEFAULT = re.compile(r"\$\{([A-Za-z_]\w*):?=")  # which assigns too
_TOKEN = re.compile(
    r"""(?P<skip>[ \t]+|\\\n|\#[^\n]*) | (?P<redirect>\d*(?:<<<|<<-?|>>|[<>]&|>\||<>|[<>](?!\())|&>>?)
    | (?P<operator>\|\||&&|;;&?|;&|\|&|\(\(|\([ \t]*\)|[\n;&|()])""",
    re.VERBOSE,
)
_PLAIN = re.compile(r"""[^ \t\n;&|()<>'"`\\$]+""")
_IN_QUOTES = re.compile(r"""[^"`\\$]+""")
_QUOTED = re.compile(r"""'[^']*'|\$'(?:[^'\\]|\\.)*'|\\.?""", re.DOTALL)
_BACKQUOTED = re.compile(r"`(?:[^`\\]|\\.)*`?", re.DOTALL)
_PARAMETER = re.compile(r"\$(?:\{[#!]?(?=\w))?\{?([A-Za-z_]\w*|[0-9?!])((?::?[-=+])?)")
_LEADING = frozenset("! if then elif else while until do time coproc".split())  # noqa: SIM905
_OPENING = frozenset({"if", "while", "until", "for", "select", "case", "{", "("})
_CLOSING = frozenset({"fi", "done", "esac", "}", ")"})


@dataclass
class Simple:
    """A simple command, with its words as they are written.

    ``follows`` is the operator before it. It ``is_apart`` if it runs in a subshell. ``function`` is the one that it is
    part of.
    """

    words: list[str] = field(default_factory=list)
    redirects: list[tuple[str, str]] = field(default_factory=list)
    follows: str = ""
    is_apart: bool = False
    is_conditional: bool = False  # it may not run
    function: str = ""

    @property
    def words_and_targets(self) -> list[str]:
        """The targets are those of its redirects."""
        return [*self.words, *(target for _, target in self.redirects)]


@dataclass
class Parameter:
    """One use of ``$NAME``. ``commands_before`` is how many commands come before the one that has it."""

    name: str
    has_default: bool
    commands_before: int


@dataclass
class Outline:
    """``backgrounds`` has the position after each ``&`` of the line's own shell. ``bare`` has no quoted text."""

    commands: list[Simple] = field(default_factory=list)
    functions: list[str] = field(default_factory=list)
    parameters: list[Parameter] = field(default_factory=list)
    substitutions: list[str] = field(default_factory=list)
    backgrounds: list[int] = field(default_factory=list)
    ends_in_background: bool = False
    functions_with_background: set[str] = field(default_factory=set)
    bare: str = ""


@dataclass
class _Block:
    """A compound command that is open. ``first`` is its first command, and ``element`` that of its latest part."""

    word: str
    first: int
    element: int
    function: str = ""


def outline(text: str) -> Outline:
    return _Scanner(text).scan()


class _Scanner:
    """Goes through the text once."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0
        self._found = Outline()
        self._bare: list[str] = []
        self._blocks = [_Block("", 0, 0)]
        self._command = Simple()
        self._last_start = 0  # the first command of the latest simple or compound one
        self._documents: list[tuple[str, bool]] = []  # each with its word, and whether tabs are stripped
        self._is_piped = False
        self._is_in_pattern = False
        self._next_body = ""  # the function whose body the next block is

    def scan(self) -> Outline:
        while self._at < len(self._text):
            token = _TOKEN.match(self._text, self._at)
            if token is None:
                self._add_word(self._word())
                continue
            self._at = token.end()
            self._bare.append(" ")
            if token["redirect"]:
                self._redirect(token[0])
            elif token["operator"]:
                self._operator(token[0])
        self._end_command()
        self._found.bare = "".join(self._bare)
        return self._found

    # Words.

    def _word(self) -> str:
        text, start = self._text, self._at
        while self._at < len(text):
            if plain := _PLAIN.match(text, self._at):
                self._bare.append(plain[0])
                self._at = plain.end()
            elif text.startswith(("<(", ">("), self._at):
                self._bare.append(text[self._at : self._at + 2])
                self._substitution(self._at + 2)
            elif text[self._at] == "(" and self._at > start and text[self._at - 1] in "=?*+@!":
                self._at = self.closing(self._at + 1, "(", ")")
            elif self._quotation():
                self._bare.append("_")
            else:
                break
        self._at = max(self._at, start + 1)
        return text[start : self._at]

    def _quotation(self, in_quotes: bool = False) -> bool:
        """Pass a quotation or an expansion, if one starts here."""
        text, at = self._text, self._at
        if (text[at] == "\\" or not in_quotes) and (quoted := _QUOTED.match(text, at)):
            self._at = quoted.end()
        elif text[at] == '"':
            self._at += 1
            self._expanding(len(text), '"')
        elif backquoted := _BACKQUOTED.match(text, at):
            self._found.substitutions.append(backquoted[0].strip("`"))
            self._note_parameters(backquoted[0])
            self._at = backquoted.end()
        elif text.startswith("$(", at):
            self._substitution(at + 2)
        elif text[at] == "$":
            if parameter := _PARAMETER.match(text, at):
                self._note(parameter)
            self._at = self.closing(at + 2, "{", "}") if text.startswith("${", at) else at + 1
        else:
            return False
        return True

    def _expanding(self, limit: int, end: str) -> None:
        """Pass text in which only expansions count, as between double quotes."""
        while self._at < limit:
            if plain := _IN_QUOTES.match(self._text, self._at, limit):
                self._at = plain.end()
            elif self._text[self._at] == '"':
                self._at += 1
                if end:
                    return
            else:
                self._quotation(in_quotes=True)

    def _substitution(self, start: int) -> None:
        self._at = self.closing(start, "(", ")")
        if not self._text.startswith("(", start):  # which is arithmetic
            self._found.substitutions.append(self._text[start : self._at - 1])

    def closing(self, start: int, opening: str, bracket: str) -> int:
        self._at, depth = start, 1
        while self._at < len(self._text) and depth:
            if not self._quotation():
                depth += {opening: 1, bracket: -1}.get(self._text[self._at], 0)
                self._at += 1
        return self._at

    def _note_parameters(self, text: str) -> None:
        for parameter in _PARAMETER.finditer(_QUOTED.sub("", text)):
            self._note(parameter)

    def _note(self, parameter: re.Match[str]) -> None:
        if not self._blocks[-1].function:
            has_default = "{" in parameter[0] and bool(parameter[2])
            self._found.parameters.append(Parameter(parameter[1], has_default, len(self._found.commands)))

    def _redirect(self, operator: str) -> None:
        while self._text.startswith((" ", "\t"), self._at):
            self._at += 1
        word = self._word()
        self._command.redirects.append((operator, word))
        if operator.lstrip("0123456789") in ("<<", "<<-"):
            self._documents.append((word, operator.endswith("-")))

    def _pass_documents(self) -> None:
        for word, strips_tabs in self._documents:
            end = re.sub(r"""['"\\]""", "", word)
            pattern = re.compile("(?m)^" + "\t*" * strips_tabs + re.escape(end) + "$")
            found = pattern.search(self._text, self._at)
            if found and end == word:
                self._expanding(found.start(), "")
            self._at = found.end() if found else len(self._text)
        self._documents = []

    # Grammar.

    def _add_word(self, word: str) -> None:
        words = self._command.words
        self._found.ends_in_background = False
        if self._is_in_pattern and word != "esac":
            return
        if words[:1] == ["function"]:
            words.clear()
            self._define(word)
        elif words[:1] == ["case"] and word == "in":
            words.clear()
            self._is_in_pattern = True
        elif words:
            words.append(word)
        elif word == "-p":  # of time
            pass
        elif word in _CLOSING:
            self._close()
        else:
            if word in _OPENING:
                self._open(word)
            if word not in _LEADING and word != "{":
                words.append(word)

    def _define(self, name: str) -> None:
        self._found.functions.append(name)
        self._next_body = name

    def _open(self, word: str) -> None:
        count = len(self._found.commands)
        self._blocks.append(_Block(word, count, count, self._next_body or self._blocks[-1].function))
        self._blocks[-1].word = "(" if self._is_piped else word
        self._next_body = ""
        self._is_piped = False

    def _close(self) -> None:
        self._is_in_pattern = False
        if len(self._blocks) > 1:
            self._last_start = self._blocks.pop().first

    def _end_command(self) -> None:
        command = self._command
        if not command.words and not command.redirects:
            return
        command.function = self._blocks[-1].function
        command.is_conditional = len(self._blocks) > 1 or command.follows in ("&&", "||")
        command.is_apart = self._is_piped or any(each.word == "(" for each in self._blocks)
        if command.words:  # or these are the redirects of a compound command
            self._last_start = len(self._found.commands)
        self._found.commands.append(command)
        self._command = Simple()
        self._is_piped = False

    def _set_apart(self, first: int) -> None:
        for command in self._found.commands[first:]:
            command.is_apart = True

    def _operator(self, operator: str) -> None:
        words = self._command.words
        if operator == "\n":
            self._pass_documents()
        if self._is_in_pattern:
            self._is_in_pattern = operator != ")"
        elif words[:1] == ["[["] and words[-1] != "]]":
            pass
        elif operator == "((":
            start = self._at - 2
            self._at = self.closing(start + 1, "(", ")")
            words.append(self._text[start : self._at])
        elif operator[0] == "(" and operator[-1] == ")":
            if words:
                self._define(words.pop())
        elif operator == "(":
            self._open("(")
        else:
            self._separate(operator)

    def _separate(self, operator: str) -> None:
        is_continued = operator == "\n" and not self._command.words and self._command.follows in ("&&", "||", "|")
        self._end_command()
        block = self._blocks[-1]
        if operator == ")":
            self._close()
            self._found.ends_in_background = False
        elif operator in ("|", "|&"):
            self._set_apart(self._last_start)
            self._is_piped = True
        elif operator == "&":
            self._set_apart(block.element)
            if any(each.word == "(" for each in self._blocks):
                pass
            elif block.function:
                self._found.functions_with_background.add(block.function)
            else:
                self._found.backgrounds.append(self._at)
                self._found.ends_in_background = True
        if operator in (";;", ";&", ";;&"):
            self._is_in_pattern = True
        if not is_continued and operator != ")":
            self._command.follows = operator
            if operator not in ("&&", "||", "|", "|&"):
                block.element = len(self._found.commands)
