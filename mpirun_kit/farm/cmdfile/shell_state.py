"""Asks a file's shell what its set-up lines have changed."""

import re
from collections.abc import Iterable

from mpirun_kit.farm.cmdfile.file_shell import FileShell
from mpirun_kit.farm.tasks.shell_setup import UNSET, ShellSetup, Variable

_FUNCTIONS = r"""
_mk_variables() {
    local _mk_name
    for _mk_name; do
        builtin printf 'variable\0%s\0' "$_mk_name"; declare -p "$_mk_name"; builtin printf '\0%s\0' "${!_mk_name}"
    done
    builtin printf 'setting\0directories\0%s\0%s\0' "$PWD" "$OLDPWD"
} >&ANSWERS 2>/dev/null
_mk_all() {
    local _mk_name _mk_names
    mapfile -t _mk_names < <(compgen -v)
    _mk_variables "${_mk_names[@]}"
    mapfile -t _mk_names < <(compgen -A function)
    for _mk_name in "${_mk_names[@]}"; do
        printf 'function\0%s\0' "$_mk_name"; declare -f "$_mk_name"; printf '\0\0'
    done
    printf 'setting\0tables\0'; declare -A; printf '\0\0'
    printf 'setting\0limits\0'; ulimit -Sa; printf '\0\0setting\0others\0'; shopt -p; umask -p; alias -p; declare -Fx
    printf '\0\0setting\0arguments\0'; (($#)) && printf ' %q' "$@"; printf '\0\0'
} >&ANSWERS 2>/dev/null
"""
_SHELLS_OWN = re.compile(
    r"_|_mk_\w*|BASH(?!_ENV|_XTRACEFD)\w*|COMP_\w+|EPOCH\w+|S?RANDOM|SECONDS|LINENO|PIPESTATUS|FUNCNAME|HISTCMD"
    r"|DIRSTACK|(OLD)?PWD|SHELLOPTS"
)
_LIMIT = re.compile(r"(?m)(-\w)\) (\w+)$")
_EMPTY_TABLE = re.compile(r"(?m)^declare -A \w+$")  # which compgen does not list
_SETS_OTHERS = re.compile(r"declare -\w*[in]")  # an assignment to such a variable may change another
_FIELDS = 4
_MOST_RECENT = 64


class ShellState:
    """Follows a shell's variables, functions and settings. Its methods raise ShellEnded."""

    def __init__(self, shell: FileShell) -> None:
        self._shell = shell
        self._variables: dict[str, Variable] = {}
        self._functions: dict[str, str] = {}
        self._settings: list[str] = []  # as commands
        self._directories = "", ""  # PWD and OLDPWD
        self._unasked: set[str] | None = None  # the variables that may have changed, or None if anything may have
        self._source = ""  # the lines that may have changed them
        self._setup: ShellSetup | None = None
        shell.ask(_FUNCTIONS)
        self._ask()
        self._first = dict(self._variables), self._functions, self._settings

    def may_have_changed(self, line: str, variables: Iterable[str] | None) -> None:
        self._source += line
        if self._unasked is not None:
            self._unasked = None if variables is None else self._unasked.union(variables)

    def _ask(self) -> dict[str, Variable]:
        """Return the variables that have changed."""
        names = self._unasked
        fields = self._shell.ask('_mk_all "$@" || :' if names is None else f"_mk_variables {' '.join(names)} || :")
        records = [fields[start : start + _FIELDS] for start in range(0, len(fields), _FIELDS)]
        own = [record for record in records if not _SHELLS_OWN.fullmatch(record[1])]
        now = {name: (text, value) for kind, name, text, value in own if kind == "variable" and "=" in text}
        if names is not None and any(_SETS_OTHERS.match(text) for text, _ in now.values()):
            self._unasked = None
            return self._ask()
        settings = {name: (text, value) for kind, name, text, value in own if kind == "setting"}
        self._directories = settings["directories"]
        changed = {name: UNSET for name in (self._variables if names is None else ()) if name not in now}
        for name, (text, value) in now.items():
            if self._variables.get(name, UNSET).declaration != text:
                is_spelled = any(f"{name}={quote}{value}" in self._source for quote in ("", '"', "'"))
                changed[name] = Variable(text, value, is_spelled)
        self._variables.update(changed)
        if names is None:
            self._functions = {name: text for kind, name, text, _ in own if kind == "function"}
            self._settings = [f"ulimit -S {flag} {value}" for flag, value in _LIMIT.findall(settings["limits"][0])]
            self._settings += _EMPTY_TABLE.findall(settings["tables"][0]) + settings["others"][0].splitlines()
            self._settings += [f"set --{settings['arguments'][0]}", *(f"set -o {name}" for name in self._shell.options)]
        self._unasked, self._source = set(), ""
        return changed

    def setup(self) -> ShellSetup:
        """All that the lines so far have changed. Successive ones share what they can."""
        if self._setup is not None and not self._source:
            return self._setup
        last, before = self._setup, (self._functions, self._settings)
        changed = self._ask()
        variables, functions, settings = self._first

        def is_as_at_first(name: str) -> bool:
            return self._variables[name].declaration == variables.get(name, UNSET).declaration

        is_alike = before == (self._functions, self._settings) and not any(map(is_as_at_first, changed))
        if last is None or not is_alike or len(last.recent) + len(changed) > _MOST_RECENT:
            gone = [f"unset -f {name}" for name in functions.keys() - self._functions.keys()]
            gone += [
                each.replace("-o", "+o") for each in settings if each[:6] == "set -o" and each not in self._settings
            ]
            changed = {}
            last = ShellSetup.of(
                {name: each for name, each in self._variables.items() if not is_as_at_first(name)},
                {name: text for name, text in self._functions.items() if functions.get(name) != text},
                gone + [command for command in self._settings if command not in settings],
            )
        self._setup = last.after(changed, *self._directories)
        return self._setup
