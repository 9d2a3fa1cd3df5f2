"""Finds the programs, scripts, files and variables that a command or some shell text names. Pure."""

import os.path
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

SHELL, PYTHON, OTHER, PROGRAM, PYTHON_MODULE, INPUT = "shell", "python", "other", "program", "module", "input"
Use = tuple[str, str, str]  # one of those kinds, a name, and the directory that it is named from

_VARIABLE = re.compile(r"\$\{?[#!]?([A-Za-z_]\w*)")
_ARITHMETIC = re.compile(r"\$?\(\((.*?)\)\)")
_COMMENT = re.compile(r"(?m)^[ \t]*#.*")
_EXPANSION = re.compile(r"""\$(\w+)|\$\{(\w+)(?::?([-=?])((?:[^{}]|\{\w+\})*))?\}|'([^']*)'|"|\\(.)""")
_TOKEN = re.compile(
    r"""\#.* | (\$\(|[\n;&|()`]) | (\d*[<>][<>&|]*|&>>?)
    | ((?: [^\s;&|()<>`'"\\$] | \$\{[^}]*\} | \$(?!\() | '[^']*' | "(?:[^"\\]|\\[\s\S])*" | \\[\s\S] )+)""",
    re.VERBOSE,
)
_OWN_FOLDER = re.compile(r"""\$\(dirname "?\$(0|\{0\}|\{?BASH_SOURCE(\[0\])?\}?)"?\)|\$\{0%/\*\}""")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_QUOTED_COMMAND = re.compile(r"\$\(([^()]*)\)")
_KEYWORDS = frozenset("! { } do elif else export if local readonly then until while".split())  # noqa: SIM905
_NO_PROGRAM = frozenset(": [ [[ case done echo esac exit false fi for printf set test true wait".split())  # noqa: SIM905
_WRAPPER = re.compile(
    r"env|eval|exec|command|time|timeout|nice|ionice|nohup|setsid|stdbuf|taskset|numactl|xargs|flock|valgrind"
    r"|\w*run|mpiexec[.\w]*|mpirun-kit|apptainer|singularity|conda"
)
_INTERPRETERS = (
    (re.compile(r"(ba|da|k|z|c|tc|)sh|source|\."), SHELL),
    (re.compile(r"(i?python|pypy)[\d.]*"), PYTHON),
    (re.compile(r"perl|ruby|Rscript|R|julia|ncl|octave|gnuplot|node|lua|tclsh|g?awk"), OTHER),
)
_MOST_WRAPPED = 4  # words after a wrapper's options, of which any may be the program
_MOST_NESTED = 8


@dataclass
class Uses:
    """What a task names."""

    files: list[Use] = field(default_factory=list)
    variables: set[str] = field(default_factory=set)


def language_of(program: str) -> str:
    """Nothing, if it is no interpreter."""
    name = os.path.basename(program)
    return next((language for pattern, language in _INTERPRETERS if pattern.fullmatch(name)), "")


def may_run_others(program: str) -> bool:
    return bool(language_of(program) or _WRAPPER.fullmatch(os.path.basename(program)) or program in _KEYWORDS)


def written_by(text: str) -> set[str]:
    """The files that ``>`` replaces, as the text spells them."""
    tokens = _TOKEN.findall(text)
    pairs = zip(tokens, tokens[1:], strict=False)  # noqa: RUF007
    return {os.path.normpath(word) for (_, sign, _), (_, _, word) in pairs if sign in (">", "1>", ">|", "&>") and word}


class ShellReader:
    """Follows ``cd`` and plain assignments, and adds what it finds to ``uses``."""

    def __init__(self, uses: Uses, environ: Mapping[str, str], cwd: str, depth: int = 0) -> None:
        self._uses = uses
        self._environ = environ
        self._assigned: dict[str, str] = {}
        self._cwd = cwd
        self._depth = depth

    def read(self, text: str, script: str = "") -> None:
        """``script`` is the file that the text comes from, if there is one."""
        if script:
            text = _OWN_FOLDER.sub(lambda _: os.path.dirname(script), _COMMENT.sub("", text))
        if "$" in text or "((" in text:
            self._uses.variables.update(_VARIABLE.findall(text))
            self._uses.variables.update(re.findall(r"[A-Za-z_]\w*", " ".join(_ARITHMETIC.findall(text))))
        words: list[str] = []
        redirect = ""
        for end, sign, word in (*_TOKEN.findall(text.replace("\\\n", "")), ("\n", "", "")):
            if word and redirect:
                if redirect == "<" and not script and text.count(word) == 1:  # or the line may change it itself
                    self._uses.files.append((INPUT, self._expand(word), self._cwd))
            elif word:
                words.append(word)
            elif end and words:
                self._simple_command(words)
                words = []
            redirect = sign

    def _expand(self, word: str) -> str:
        def value(match: re.Match[str]) -> str:
            if not (name := match[1] or match[2]):
                return match[5] or match[6] or ""
            found = self._assigned.get(name) or self._environ.get(name, "")
            return found or (self._expand(match[4]) if match[3] in ("-", "=") else "")

        if word.startswith("~/"):
            word = "$HOME" + word[1:]
        return _EXPANSION.sub(value, word)

    def _simple_command(self, words: list[str]) -> None:
        argv: list[str] = []
        for word in words:
            for inner in _QUOTED_COMMAND.findall(word):
                self._nested(inner)
            if not argv and (assignment := _ASSIGNMENT.fullmatch(word)):
                self._assigned[assignment[1]] = self._expand(assignment[2])
            elif argv or word not in _KEYWORDS:
                expanded = self._expand(word)
                argv += expanded.split() if word[0] == "$" else [expanded]
        if argv[:1] == ["cd"]:
            self._cwd = os.path.normpath(os.path.join(self._cwd, argv[-1]))
        elif argv and argv[0] not in _NO_PROGRAM:
            self.command(argv)

    def _nested(self, text: str) -> None:
        if self._depth < _MOST_NESTED:
            ShellReader(self._uses, {**self._environ, **self._assigned}, self._cwd, self._depth + 1).read(text)

    def command(self, argv: Sequence[str]) -> None:
        """Words that have been expanded."""
        for position in _program_positions(argv):
            self._uses.files.append((PROGRAM, argv[position], self._cwd))
            if language := language_of(argv[position]):
                self._script(language, argv[position + 1 :])
                return

    def _script(self, language: str, arguments: Sequence[str]) -> None:
        for before, word in zip(("", *arguments), arguments, strict=False):
            if word.startswith(("-", "+")) or "=" in word[:40].partition(" ")[0] and before[-1:] != "c":  # noqa: RUF021
                continue
            if language == SHELL and re.fullmatch(r"-\w*c", before):
                self._nested(word)
            elif language == PYTHON and before in ("-c", "-m"):
                imported = re.findall(r"\b(?:import|from)\s+([\w.]+)", word) if before == "-c" else [word]
                self._uses.files += [(PYTHON_MODULE, name, self._cwd) for name in imported]
            elif re.fullmatch(r"[-+]\w*[oOWX]", before):  # the value of an option
                continue
            else:
                self._uses.files.append((language, word, self._cwd))
            return


def _program_positions(argv: Sequence[str]) -> Iterator[int]:
    """The first word, and after a wrapper such as ``timeout`` the words that may be the program that it runs."""
    yield 0
    left = _MOST_WRAPPED if _WRAPPER.fullmatch(os.path.basename(argv[0])) else 0
    for position, word in enumerate(argv[1:], 1):
        if left and word and word[0] != "-" and not word[0].isdigit() and "=" not in word:
            yield position
            if _WRAPPER.fullmatch(os.path.basename(word)):
                left = _MOST_WRAPPED
            else:
                left = left - 1 if argv[position - 1][:1] == "-" or word.endswith(".sif") else 0
