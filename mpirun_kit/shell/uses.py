"""Finds the programs, scripts, files and variables that a command or some shell text names.

It follows a script into those that it runs or sources, with its variables, arguments and directory.
"""

import contextlib
import functools
import glob
import os.path
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from mpirun_kit.process.shells import exported_functions
from mpirun_kit.shell import expansion
from mpirun_kit.shell.expansion import BETWEEN, UNKNOWN, Values, Variable, Variables, distinct, expand
from mpirun_kit.shell.outline import ASSIGNMENT, DEFAULT, Outline, Simple, outline

SHELL, PYTHON, OTHER, PROGRAM, PYTHON_MODULE, INPUT = "shell", "python", "other", "program", "module", "input"
OPTIONAL = "optional"  # a script that is sourced only if it is there

_VARIABLE = re.compile(r"\$\{?[#!]?([A-Za-z_]\w*)")
_ARITHMETIC = re.compile(r"\(\((.*?)\)\)|\$\{\w+\[([^]]*)\]|\$\{\w+:([\w :]+)\}")
SYSTEM = ("/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/", "/dev/", "/proc/", "/sys/", "/etc/")  # its own tools and files
_COMMENT = re.compile(r"(?m)^[ \t]*#(?![A-Z]{2}).*")  # but not a scheduler's directive in a here-document
_DECLARING = frozenset("declare export local readonly typeset".split())  # noqa: SIM905
_NO_PROGRAM = frozenset(": case echo exit false popd printf return set true wait".split())  # noqa: SIM905
_COPYING = frozenset("cp cpfs cpreq install ln rsync".split())  # noqa: SIM905
_LAUNCHER = re.compile(r"\w*run|mpiexec[.\w]*|mpirun-kit|apptainer|singularity|conda")
_WRAPPER = re.compile(
    r"env|exec|command|time|timeout|nice|ionice|nohup|setsid|stdbuf|taskset|numactl|xargs|flock|valgrind"
)
_INTERPRETERS = (
    (re.compile(r"(ba|da|k|z|c|tc|)sh"), SHELL),
    (re.compile(r"(i?python|pypy)[\d.]*"), PYTHON),
    (re.compile(r"perl|ruby|Rscript|R|julia|ncl|octave|gnuplot|node|lua|tclsh|g?awk"), OTHER),
)
_SHEBANG = re.compile(rb"#!\s*(?:\S*env\s+(?:-\S+\s+)*)?(\S+)")
_MOST_WRAPPED = 4  # words after a wrapper's options, of which any may be the program
_MOST_NESTED = 8
_MOST_SEARCHES = 3  # values of PATH
_MOST_DIRECTORIES = 12  # that one cd may lead to
_TAKES_VALUE = {SHELL: re.compile(r"[-+]\w*[oO]"), PYTHON: re.compile(r"-\w*[WX]")}  # options
_MOST_COMMANDS = 200_000  # that are followed for one command
_MOST_REMEMBERED = 1000  # calls of one script


class Lookup(NamedTuple):
    """A file that a command names. ``search`` is PATH for a program's bare name, and PYTHONPATH for Python."""

    kind: str
    name: str  # an absolute path, unless it is searched for
    search: str = ""
    interpreter: str = ""  # that runs a Python script or module


class Found(NamedTuple):
    """The file that a lookup leads to. ``text`` is shell text that it runs, which for a shell script is its own."""

    path: str
    text: str = ""


Look = Callable[[Lookup], Found | None]


@dataclass
class Uses:
    """What a command names."""

    lookups: dict[Lookup, Found | None] = field(default_factory=dict)
    variables: set[str] = field(default_factory=set)
    functions: dict[str, str] = field(default_factory=dict)  # the exported ones that it calls
    has_launcher: bool = False  # so that a program may run in a launch or a container of its own

    def include(self, other: "Uses", shadowed: Set[str] = frozenset()) -> None:
        self.lookups.update(other.lookups)
        self.variables |= other.variables - shadowed
        self.functions.update(other.functions)
        self.has_launcher |= other.has_launcher


@functools.lru_cache(maxsize=256)
def language_of(program: str) -> str:
    """Nothing, if it is no interpreter."""
    name = os.path.basename(program)
    return next((language for pattern, language in _INTERPRETERS if pattern.fullmatch(name)), "")


def interpreter_in(text: bytes) -> str:
    """Of a file that is run as a program. Nothing, if it is compiled."""
    if b"\0" in text[:1000]:
        return ""
    shebang = _SHEBANG.match(text)
    return os.fsdecode(shebang[1]) if shebang else "sh"


def locate(lookup: Lookup) -> str | None:
    is_searched = not os.path.isabs(lookup.name)
    for folder in lookup.search.split(os.pathsep) if is_searched else [""]:
        path = os.path.normpath(os.path.join(folder, lookup.name))
        if os.path.isfile(path) and (lookup.kind != PROGRAM or os.access(path, os.X_OK)):
            return path
    return None


def written_by(text: str) -> set[str]:
    """The files that ``>`` replaces, as the text spells them."""
    if ">" not in text:
        return set()
    redirects = (redirect for command in outline(text).commands for redirect in command.redirects)
    return {os.path.normpath(word) for sign, word in redirects if sign in (">", "1>", ">|", "&>") and word}


class _Word(NamedTuple):
    """A word as it is written, and the values that it may have."""

    text: str
    values: Callable[[], Values]

    @property
    def path(self) -> str:
        return _path(self.text)

    def fields(self) -> list[list[str]]:
        is_split = "$" in self.text and '"' not in self.text
        return [value.replace(BETWEEN, " ").split() if is_split else value.split(BETWEEN) for value in self.values()]


@functools.lru_cache(maxsize=1 << 14)
def _path(word: str) -> str:
    """As it is written, without the quotes and braces that may differ between two mentions."""
    return re.sub(r"""["'{}]""", "", word).removeprefix("./")


def _literal(text: str) -> _Word:
    return _Word("" if "$" in text else text, lambda: (text,))


_Calls = dict[tuple[str, ...], dict[tuple[Values, ...], Uses]]  # by the variables that decided it, and their values


class UsesFinder:
    """``look`` finds files. What a script names is remembered, with the variables that decided it."""

    def __init__(self, look: Look, environ: Mapping[str, str]) -> None:
        self.look = look
        self.functions = exported_functions(environ)
        self.commands_left = 0
        self._environ = environ
        self._calls: dict[Found, _Calls] = {}

    def start(self, cwd: str, own: Mapping[str, str]) -> "ShellReader":
        """For one command, whose ``own`` variables go before the others."""

        def inherited(name: str) -> Values:
            default = os.defpath if name == "PATH" else ""
            return (cwd if name == "PWD" else own.get(name, self._environ.get(name, default)),)

        self.commands_left = _MOST_COMMANDS
        return ShellReader(self, inherited, depth=0)

    def of_script(self, script: Found, given: Variable, depth: int) -> Uses:
        calls = self._calls.setdefault(script, {})
        for names, known in calls.items():
            uses = known.get(tuple(map(given, names)))
            if uses is not None and all(self.look(lookup) == found for lookup, found in uses.lookups.items()):
                return uses
        asked: dict[str, Values] = {}

        def inherited(name: str) -> Values:
            if name not in asked:
                asked[name] = (script.path,) if name in ("0", "BASH_SOURCE") else given(name)
            return asked[name]

        reader = ShellReader(self, inherited, depth)
        reader.read(script.text, is_file=True)
        uses = reader.finish()
        names = tuple(name for name in asked if name not in ("0", "BASH_SOURCE"))
        if len(known := calls.setdefault(names, {})) > _MOST_REMEMBERED:
            known.clear()
        if self.commands_left > 0:  # or it is not whole
            known[tuple(asked[name] for name in names)] = uses
        return uses


@functools.lru_cache(maxsize=256)
def _parsed(text: str, is_file: bool) -> tuple[Outline, frozenset[str], frozenset[str]]:
    """With the variables that it names, and apart from those the ones that it always assigns before it names them."""
    code = _COMMENT.sub("", text) if is_file else text
    first_named: dict[str, int] = {}
    for named in _VARIABLE.finditer(code):
        first_named.setdefault(named[1], named.start())
    for expression in _ARITHMETIC.finditer(code):
        for name in re.findall(r"[A-Za-z_]\w*", "".join(filter(None, expression.groups()))):
            first_named[name] = min(first_named.get(name, len(code)), expression.start())
    found = outline(text)
    shadowed = set()
    for command in found.commands:
        if not (command.is_conditional or command.is_apart):
            for name, word in _assigned_by(command).items():
                if 0 <= code.find(word) <= first_named.get(name, len(code)) - len(word):
                    shadowed.add(name)
    return found, frozenset(first_named.keys() - shadowed), frozenset(shadowed)


def _assigned_by(command: Simple) -> dict[str, str]:
    """For the rest of its shell, each with its word."""
    words = command.words[1:] if command.words[:1] == ["export"] else command.words
    assignments = [re.fullmatch(r"(\w+)=.*", word, re.DOTALL) for word in words]
    return {each[1]: each[0] for each in assignments if each} if all(assignments) else {}


class ShellReader:
    """One shell. Give it text with ``read``, or words with ``command``, and then call ``finish``.

    ``reads_arguments`` says that what it runs may depend on more than the first word of a command.
    ``directories`` are those that it enters, and does not itself make or remove.
    """

    def __init__(self, finder: UsesFinder, inherited: Variable, depth: int) -> None:
        self._finder = finder
        self._variables = Variables(inherited)
        self._depth = depth
        self._uses = Uses()
        self._functions: set[str] = set()
        self._shadowed: set[str] = set()  # variables whose inherited value it has replaced unseen
        self._in_functions: list[Simple] = []  # which are read again at the end, with all variables and arguments
        self._substitutions: list[str] = []
        self._originals: dict[str, list[_Word]] = {}  # of the files that it copies, by the last part of each name
        self._written: set[str] = set()  # the files that it makes, as they are written
        self._tested: set[str] = set()  # those that it tests, as in [ -f FILE ]
        self._interpreter = ""  # that was named last
        self.reads_arguments = False
        self.directories: list[str] = []

    def read(self, text: str, is_file: bool = False) -> None:
        with contextlib.suppress(RecursionError):
            found, variables, shadowed = _parsed(text, is_file)
            self._uses.variables |= variables - self._shadowed
            self._functions.update(found.functions)
            self._in_functions += [command for command in found.commands if command.function]
            self._substitutions += found.substitutions
            for command in found.commands:
                self._simple_command(command)
                if shadowed and not command.is_conditional:
                    self._shadowed |= shadowed.intersection(_assigned_by(command))
            if not is_file:
                self._note_inputs(found)
            if re.search(r"\b(mkdir|mv|rm|rsync|tar)\b", text):
                self.directories.clear()

    def command(self, argv: Sequence[str]) -> None:
        with contextlib.suppress(RecursionError):
            self._run(list(map(_literal, argv)))

    def add_input(self, name: str) -> None:
        self._look(INPUT, name)

    def finish(self) -> Uses:
        with contextlib.suppress(RecursionError):
            for command in self._in_functions[:]:
                self._simple_command(command)
            for text in dict.fromkeys(self._substitutions):
                for command in _parsed(text, False)[0].commands:
                    self._simple_command(command, is_entered=False)
        return self._uses

    def _word(self, text: str) -> _Word:
        return _Word(text, functools.partial(expand, text, self._variables.as_now()))

    def _now(self, name: str) -> Values:
        return self._variables.as_now()(name)

    def _note_inputs(self, found: Outline) -> None:
        """A file that the text names again may be one that it changes itself."""
        commands = [*found.commands, *(each for text in found.substitutions for each in outline(text).commands)]
        redirects = [redirect for command in commands for redirect in command.redirects]
        words = [word for command in commands for word in command.words_and_targets]
        for sign, word in redirects:
            if sign in ("<", "0<") and words.count(word) == 1:
                for name in self._word(word).values():
                    self.add_input(name)

    def _simple_command(self, command: Simple, is_entered: bool = True) -> None:
        self._written.update(_path(word) for sign, word in command.redirects if ">" in sign)
        words = list(command.words)
        for word in words:
            if default := DEFAULT.match(word.lstrip('"')):
                self._variables.assign(default[1], self._word(word).values)
        is_declaration = bool(words) and words[0] in _DECLARING
        while words and ((assignment := ASSIGNMENT.fullmatch(words[0])) or is_declaration):
            if assignment:
                self._variables.assign(assignment[1], self._word(assignment[2]).values)
            del words[0]
        if words[:1] == ["for"] and words[1:]:
            self._loop(words[1], [self._word(word) for word in (words[3:] if words[2:] else ['"$@"'])])
        elif words[:1] in (["["], ["[["], ["test"]):
            self._tested.update(map(_path, words))
        elif words[:1] in (["cd"], ["pushd"]):
            if is_entered:
                self._enter(self._word(words[-1] if words[1:] else "$HOME"))
        elif words[:1] == ["shift"]:
            self._variables.assign("@", functools.partial(_shifted, self._variables.as_now()))
        elif words and not words[0].startswith("(("):
            self._run(list(map(self._word, words)))

    def _loop(self, name: str, words: list[_Word]) -> None:
        here = functools.partial(self._variables.as_now(), "PWD")

        def matches(pattern: str) -> Iterable[str]:
            if not glob.has_magic(pattern) or UNKNOWN in pattern:
                return [pattern]
            return [path for folder in here() for path in sorted(glob.glob(pattern, root_dir=folder))]

        def values() -> Values:
            fields = (each for word in words for fields in word.fields() for each in fields)
            return distinct(value for each in fields for value in matches(each))

        self._variables.assign(name, values)

    def _enter(self, word: _Word) -> None:
        here = functools.partial(self._variables.as_now(), "PWD")

        def entered() -> Values:
            names = (name for name in word.values() if UNKNOWN not in name and name != "-")
            return distinct(path for name in names for path in expansion.paths(name, here))[:_MOST_DIRECTORIES]

        self._variables.assign("PWD", entered)
        if not self._depth:
            self.reads_arguments = True
            if not self._uses.lookups:  # or a program that it has run may have made the directory
                self.directories += entered()[:1]

    def _run(self, words: Sequence[_Word]) -> None:
        self._finder.commands_left -= 1
        if not words or self._finder.commands_left < 0:
            return
        for fields in words[0].fields():
            arguments = [*map(_literal, fields[1:]), *words[1:]]
            if not fields or not fields[0] or fields[0] == UNKNOWN:  # as a launcher's variable may be
                self._run_wrapped(arguments)
            elif fields[0] not in _NO_PROGRAM:
                self._run_program(fields[0], words[0], arguments)

    def _run_program(self, program: str, word: _Word, arguments: list[_Word]) -> None:
        name = os.path.basename(program)
        if program in self._finder.functions and program not in self._functions:
            self._uses.functions[program] = self._finder.functions[program]
            self.read(f"{program}{self._finder.functions[program]}")
        if program in self._functions:
            self._variables.assign("@", self._arguments(arguments))
            return
        if program in (".", "source", "eval"):
            self.reads_arguments = True
            self._read_nested(arguments, is_file=program != "eval")
            return
        files = self._copied(word) or self._made_or_found(PROGRAM, program, word)
        for found in files:
            self._call(found, arguments)
        if name in _COPYING:
            self._note_copy([each for each in arguments if not each.text.startswith("-")])
        elif language := language_of(name):
            self.reads_arguments = True
            self._interpreter = files[0].path if files else ""
            self._run_script(language, arguments)
        elif (is_launcher := bool(_LAUNCHER.fullmatch(name))) or _WRAPPER.fullmatch(name):
            self._uses.has_launcher |= is_launcher
            self._run_wrapped(arguments)

    def _arguments(self, words: Sequence[_Word]) -> Callable[[], Values]:
        def values() -> Values:
            self.reads_arguments = True
            return expansion.joined([tuple(map(BETWEEN.join, word.fields())) for word in words], BETWEEN)

        return functools.cache(values)

    def _run_wrapped(self, words: Sequence[_Word]) -> None:
        """After a tool such as ``timeout``, the program is the first word that is no option, or no option's value."""
        self.reads_arguments = True
        left = _MOST_WRAPPED
        before = ""
        for position, word in enumerate(words):
            if not left and word.text != ":":
                continue
            fields = word.fields()[0] or [""]
            if word.text == ":":  # a launcher's next program
                left = _MOST_WRAPPED
            elif assignment := ASSIGNMENT.fullmatch(fields[0]):
                self._variables.assign(assignment[1], _literal(assignment[2]).values)
            elif fields[0] and fields[0][0] not in "-0123456789":
                self._run(words[position:])
                left = left - 1 if before.startswith("-") or fields[0].endswith((".sif", "exec", "run")) else 0
            before = fields[-1]

    def _run_script(self, language: str, words: Sequence[_Word]) -> None:
        before = ""
        for position, word in enumerate(words):
            values = word.values()
            option = before
            before = values[0]
            is_option = values[0].startswith(("-", "+"))
            is_value = language in _TAKES_VALUE and _TAKES_VALUE[language].fullmatch(option)
            is_setting = language == OTHER and ASSIGNMENT.fullmatch(values[0])  # as for awk or ncl
            if is_option or is_value or is_setting:
                continue
            for value in values:
                if language == SHELL and re.fullmatch(r"-\w*c", option):
                    self._run_text(value, words[position + 2 :])
                elif language == PYTHON and option == "-c":
                    for module in re.findall(r"\b(?:import|from)\s+([\w.]+)", value):
                        self._look(PYTHON_MODULE, module)
                elif language == PYTHON and option == "-m":
                    self._look(PYTHON_MODULE, f"{value}.__main__")
                else:
                    for found in self._made_or_found(language, value, word):
                        self._call(found, words[position + 1 :])
            return

    def _given(self, arguments: Sequence[_Word]) -> Variable:
        """What another shell inherits."""
        now = self._variables.as_now()
        own = self._arguments(arguments)
        return lambda name: own() if name == "@" else now(name)

    def _run_text(self, text: str, arguments: Sequence[_Word]) -> None:
        if self._depth < _MOST_NESTED:
            reader = ShellReader(self._finder, self._given(arguments), self._depth + 1)
            reader.read(text)
            self._uses.include(reader.finish())

    def _call(self, found: Found, arguments: Sequence[_Word]) -> None:
        if found.text and self._depth < _MOST_NESTED:
            self._uses.include(self._finder.of_script(found, self._given(arguments), self._depth + 1), self._shadowed)

    def _read_nested(self, words: Sequence[_Word], is_file: bool) -> None:
        """A file that is sourced, or the words of ``eval``."""
        if not words or self._depth >= _MOST_NESTED:
            return
        self._depth += 1
        if not is_file:
            for text in expansion.joined([word.values() for word in words], " "):
                self.read(text.replace(BETWEEN, " "), is_file=True)
        else:
            is_made = os.path.basename(words[0].path) in self._originals
            kind = OPTIONAL if words[0].path in self._tested and not is_made else SHELL
            for found in [each for name in words[0].values() for each in self._made_or_found(kind, name, words[0])]:
                self._variables.assign("BASH_SOURCE", _literal(found.path).values)
                if words[1:]:
                    self._variables.assign("@", self._arguments(words[1:]))
                self.read(found.text, is_file=True)
        self._depth -= 1

    def _note_copy(self, words: Sequence[_Word]) -> None:
        """A command that only copies a program depends on it, so that those that wait for the copy do."""
        for source in words[:-1]:
            for name in {os.path.basename(source.path), os.path.basename(words[-1].path)}:
                self._originals.setdefault(name, []).append(source)
            if not self._depth:
                self.reads_arguments = True
                self._at(PROGRAM, source.values()[0])

    def _copied(self, word: _Word) -> list[Found]:
        """The original of a program that the script has copied or linked into place."""
        originals = self._originals.get(os.path.basename(word.path), ()) if "/" in word.text else ()
        return [found for source in originals for path in source.values() for found in self._at(PROGRAM, path)]

    def _made_or_found(self, kind: str, name: str, word: _Word) -> list[Found]:
        """A script that is written by the one that runs it is part of that one."""
        return [] if word.path in self._written else self._look(kind, name)

    def _look(self, kind: str, name: str) -> list[Found]:
        if not name or UNKNOWN in name:
            return []
        if kind == PYTHON_MODULE:
            searches = expansion.joined([self._now("PWD"), self._now("PYTHONPATH")[:1]], os.pathsep)
            return self._found(Lookup(kind, name, search, self._interpreter) for search in searches)
        if os.sep in name or kind not in (PROGRAM, SHELL):
            return self._at(kind, name)
        found = self._at(kind, name) if kind == SHELL else []
        searches = () if found else self._now("PATH")[:_MOST_SEARCHES]
        return found or self._found(Lookup(kind, name, self._absolute(search)) for search in searches)

    def _at(self, kind: str, name: str) -> list[Found]:
        paths = expansion.paths(name, lambda: self._now("PWD")) if UNKNOWN not in name else ()
        search = self._absolute(self._now("PYTHONPATH")[0]) if kind in (PYTHON, PROGRAM) else ""
        return self._found(Lookup(kind, path, search, self._interpreter if kind == PYTHON else "") for path in paths)

    def _absolute(self, search: str) -> str:
        folders = [folder for folder in search.split(os.pathsep) if UNKNOWN not in folder] if search else []
        here = functools.partial(self._now, "PWD")
        return os.pathsep.join(path for folder in folders for path in expansion.paths(folder, here)[:1])

    def _found(self, lookups: Iterable[Lookup]) -> list[Found]:
        answers = {lookup: self._finder.look(lookup) for lookup in lookups}
        self._uses.lookups.update(answers)
        return list(dict.fromkeys(found for found in answers.values() if found is not None))


def _shifted(variable: Variable) -> Values:
    """A ``shift`` may be in a loop."""
    lists = (each.split(BETWEEN) for each in variable("@"))
    return distinct(BETWEEN.join(each[start:]) for each in lists for start in range(1, len(each)))
