"""What a job table may say, and how its file is read into rules. docs/job-table.md describes each key.

Python parses its arithmetic, and runs none of it.
"""

import ast
import contextlib
import functools
import keyword
import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mpirun_kit import site_configs
from mpirun_kit.cluster import schema, yaml_files
from mpirun_kit.cluster.schema import SWITCH, TEXT, ByName, ListOf, Scalar, Section, ValueKind
from mpirun_kit.cluster.site import DIRECTIVES, MEMORY
from mpirun_kit.cluster.site_files import is_path, name_of
from mpirun_kit.cluster.yaml_files import WithLines
from mpirun_kit.errors import InvalidValue, TableError, choices
from mpirun_kit.expr import arguments
from mpirun_kit.launch.cards import ALL_MEMORY, time_limit
from mpirun_kit.units import brief, seconds, size

MAX_LENGTH = 500  # characters
LARGEST = 10**18
FUNCTIONS: dict[str, Callable[[list[int]], int]] = {"min": min, "max": max}
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_TOKENS = re.compile(r"(?:[-+*/%(), ]|\b(?:[0-9]+|[A-Za-z_]\w*)\b)+", re.ASCII)
_ALLOWED = "Use whole numbers, names of values, + - * // %, min, max and parentheses."
FORMAT_VERSION = 1
_SECOND = "__second__"  # stands for the unit in arithmetic on times
_TIME = re.compile(r"\b([0-9]+)([smhd])\b", re.IGNORECASE)
SITE = "site"  # in a rule's condition, beside the choices

COMMAND_LINE = "the command line"  # as the source of a setting


@dataclass(frozen=True, slots=True)
class Formula:
    """A number, or arithmetic that gives one. ``names`` are those of the values in it."""

    text: str
    tree: ast.expr
    names: tuple[str, ...]

    def value(self, value_of: Callable[[str], int]) -> int:
        try:
            return _evaluate(self.tree, lambda name: 1 if name == _SECOND else value_of(name))
        except ZeroDivisionError:
            raise InvalidValue(f"{brief(self.text, 80)} divides by 0.") from None
        except OverflowError:
            raise InvalidValue(f"{brief(self.text, 80)} gives a number of more than 18 digits.") from None


@functools.lru_cache(maxsize=4096)
def parse(typed: str) -> Formula:
    text = " ".join(typed.split())
    if len(text) > MAX_LENGTH:
        raise InvalidValue(f"arithmetic may have {MAX_LENGTH} characters. Give parts of it names under 'values'.")
    try:
        if not _TOKENS.fullmatch(text):
            raise SyntaxError
        tree = ast.parse(text, mode="eval").body
        names: dict[str, int] = {}
        _evaluate(tree, lambda name: names.setdefault(name, 0), is_trial=True)
        return Formula(text, tree, tuple(names))
    except (SyntaxError, RecursionError, MemoryError):
        raise InvalidValue(f"{brief(text, 80)!r} is neither a whole number nor arithmetic. {_advice(text)}") from None


def _advice(text: str) -> str:
    if text.count("(") > text.count(")"):
        return "Close each parenthesis. Inside {...}, put arithmetic that holds a comma in quotes."
    if re.search(r"(?<!/)/(?!/)", text):
        return "Divide with //, which rounds down."
    if re.search(r"\b0[0-9]", text):
        return "Leave out the leading 0."
    return _ALLOWED


def _evaluate(node: ast.expr, value_of: Callable[[str], int], is_trial: bool = False) -> int:
    """Raise SyntaxError for anything but arithmetic. In a trial every part gives 1, so nothing else can fail."""
    match node:
        case ast.Constant(value=value) if type(value) is int:
            result = value
        case ast.Name(id=name):
            result = value_of(name)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as op, operand=operand):
            result = _evaluate(operand, value_of, is_trial) * (-1 if isinstance(op, ast.USub) else 1)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_evaluate(left, value_of, is_trial), _evaluate(right, value_of, is_trial))
        case ast.Call(func=ast.Name(id=name), args=[_, *_] as arguments, keywords=[]) if name.lower() in FUNCTIONS:
            result = FUNCTIONS[name.lower()]([_evaluate(argument, value_of, is_trial) for argument in arguments])
        case _:
            raise SyntaxError
    if not is_trial and abs(result) >= LARGEST:
        raise OverflowError
    return 1 if is_trial else result


def _duration(plain: Callable[[str], float]) -> Scalar:
    """A time that ``plain`` reads, or arithmetic on times, which gives seconds."""

    def convert(text: str) -> float | Formula:
        if not (_TIME.search(text) and re.search(r"[-+*/%(]", text)):
            return plain(text)
        sizes = {"s": 1, "m": 60, "h": 3600, "d": 86400}
        with contextlib.suppress(InvalidValue):
            formula = parse(_TIME.sub(lambda time: f"({int(time[1]) * sizes[time[2].lower()]} * {_SECOND})", text))
            if _power_of_time(formula.tree) == 1:
                return Formula(text, formula.tree, tuple(name for name in formula.names if name != _SECOND))
        advice = "Use whole numbers, with one unit in each term, as in 10m + hours * 90s."
        raise InvalidValue(f"{brief(text, 80)} gives no time. {advice}")

    return Scalar("a time, such as 30m, 01:30:00, PT30M or 10m + hours * 90s", convert)


def _power_of_time(node: ast.expr) -> float:
    """1 for a time and 0 for a number. It is NaN where the two are added or compared."""
    match node:
        case ast.BinOp(left=left, op=ast.Mult() | ast.FloorDiv() as op, right=right):
            return _power_of_time(left) + _power_of_time(right) * (1 if isinstance(op, ast.Mult) else -1)
        case ast.Name(id=name):
            return name == _SECOND
    parts = node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
    powers = {_power_of_time(part) for part in parts if isinstance(part, ast.expr)} or {0}
    return powers.pop() if len(powers) == 1 else math.nan


def _node_memory(text: str) -> str:
    if text.lower() == ALL_MEMORY:
        return ALL_MEMORY
    size(text, "a node's memory")
    return text


def _identifier(text: str) -> str | None:
    is_taken = keyword.iskeyword(text) or text.lower() in (SITE, *FUNCTIONS)
    return text if text.isascii() and text.isidentifier() and not is_taken else None


def _not_empty(items: tuple[Any, ...]) -> str:
    return "" if items else "is an empty list. Name one or more."


def _repeated(items: tuple[str, ...]) -> str:
    if len({item.lower() for item in items}) < len(items):
        return "names one thing twice, or two that differ only in letter case. Keep one."
    return _not_empty(items)


FORMULA = Scalar("a whole number, or arithmetic on values", parse, {"type": ["integer", "string"]})
ONE_LINE = Scalar("one line of text", lambda text: text if text.strip() and text.isprintable() else None)
NAME = Scalar(
    "a name of letters, digits and _.+-",
    lambda text: text if re.fullmatch(r"\w[\w.+-]{0,199}", text, re.ASCII) else None,
)
IDENTIFIER = Scalar("a name of letters, digits and _, other than site, min, max and Python's own words", _identifier)
MODULE = Scalar("a module's name", lambda text: arguments.module_names(text)[0])
VALUES = ByName(IDENTIFIER, FORMULA)

OF_A_PROGRAM: dict[str, ValueKind] = {
    "ranks": FORMULA,
    "nodes": FORMULA,
    "threads": FORMULA,
    "cpus": FORMULA,
    "gpus": FORMULA,
    "ppn": FORMULA,
    "memory": MEMORY,
    "env": ByName(schema.VARIABLE, TEXT),
    "prefix": ListOf(TEXT, takes_words=True),
    "modules": ListOf(MODULE, takes_words=True),
    "fill_nodes": SWITCH,
    "trust_exit": SWITCH,
}
OF_A_CARD: dict[str, ValueKind] = {
    "time": _duration(time_limit),
    "queue": ONE_LINE,
    "qos": ONE_LINE,
    "account": ONE_LINE,
    "account_from": schema.VARIABLE,
    "spares": FORMULA,
    "exclusive": SWITCH,
    "node_memory": Scalar("a size, such as 96G, or all", _node_memory),
    "directives": DIRECTIVES,
}
_LIMIT = _duration(lambda text: seconds(text, "a limit"))
POLICY: dict[str, ValueKind] = {
    "watch": _LIMIT,
    "stall": _LIMIT,
    "on_hang": schema.one_of("warn", "kill"),
    "watch_file": ListOf(TEXT),
    "timeout": _LIMIT,
    "grace": _LIMIT,
    "screen": SWITCH,
    "relaunch": FORMULA,
    "prepare": TEXT,
}
# Each replaces the other.
RIVALS = {"ranks": "nodes", "nodes": "ranks", "account": "account_from", "account_from": "account"}
_SETTINGS = {**OF_A_PROGRAM, **OF_A_CARD, **POLICY, "values": VALUES}
_PROGRAMS = {"programs": ByName(NAME, Section(OF_A_PROGRAM))}
_CONDITION = {"if": ByName(schema.VARIABLE, ListOf(TEXT, _not_empty))}
_RULES = ListOf(Section({**_CONDITION, **_SETTINGS, **_PROGRAMS}))

TABLE = Section(
    {
        "version": schema.whole_number(FORMAT_VERSION, FORMAT_VERSION),
        "sites": ListOf(TEXT, _repeated),
        "choices": ByName(IDENTIFIER, ListOf(ONE_LINE, _repeated)),
        "values": VALUES,
        "defaults": Section({**_SETTINGS, "rules": ListOf(Section({**_CONDITION, **_SETTINGS}))}),
        "jobs": ByName(NAME, Section({**_SETTINGS, **_PROGRAMS, "launches": ListOf(NAME, _repeated), "rules": _RULES})),
    }
)
TABLE_FILE = schema.YamlFormat(
    "job table",
    FORMAT_VERSION,
    TABLE,
    TableError,
    "The manual's page on the job table shows each key.",
    max_bytes=8 << 20,
    max_values=1_000_000,
)


class Names:
    """Names of one kind, in their order."""

    def __init__(self, names: Iterable[str]) -> None:
        self._declared: dict[str, str] = {}
        for name in names:
            self._declared.setdefault(name.lower(), name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._declared.values())

    def __len__(self) -> int:
        return len(self._declared)

    def find(self, typed: str) -> str | None:
        """The name as it was declared."""
        return self._declared.get(typed.lower())

    def advice(self, typed: str) -> str:
        return brief(choices(typed, self), 1000)


class Setting(NamedTuple):
    """One value, and where the table gives it. None takes back what an earlier rule gave."""

    value: Any
    line: int
    source: str  # such as "rule 2 of fcst, if CASE=C768"


SettingsByKey = Mapping[str, Setting]


class TableRule(NamedTuple):
    """Settings that hold under a condition. A job's own settings are a rule with none."""

    condition: Mapping[str, frozenset[str]]  # the values that match, for each choice and for the site
    line: int
    values: SettingsByKey
    card: SettingsByKey  # and the policy
    every_program: SettingsByKey
    programs: Mapping[str, SettingsByKey]


@dataclass(frozen=True, slots=True)
class JobRules:
    """A job's rules, after those of the defaults. ``choices`` are those that it depends on."""

    name: str
    line: int
    programs: Names
    values: Names
    choices: tuple[str, ...]
    rules: tuple[TableRule, ...]
    launches: tuple["JobRules", ...] = ()  # other jobs that are run under its card

    def gives_ranks(self, program: str) -> bool:
        """Whether any rule does, matching or not."""
        settings = (each for rule in self.rules for each in (rule.every_program, rule.programs.get(program, {})))
        return any("ranks" in each or "nodes" in each for each in settings)


def site_name(typed: str) -> str:
    return name_of(typed) if is_path(typed) else site_configs.ALIASES.get(typed.lower(), typed.lower())


class TableFile:
    """A table as its file gives it. ``sites`` has the name or the path by which to load each."""

    def __init__(self, path: str) -> None:
        self.path = path
        top = yaml_files.read(path, TABLE_FILE)
        if not top.get("jobs"):
            raise TableError(f"{path}: the table has no jobs. Name them under 'jobs:'.")
        folder = os.path.dirname(os.path.abspath(path))
        self.sites = {
            site_name(typed): os.path.abspath(os.path.join(folder, os.path.expanduser(typed)))
            if is_path(typed)
            else typed
            for typed in top.get("sites") or ()
        }
        self.sites_line = top.lines.get("sites", 1)
        self.site_mentions: dict[str, int] = {}  # the first line of a condition that names each
        self.choice_names = self._declared(top.part("choices"))
        self.choices = {name: Names(top["choices"][name]) for name in self.choice_names}
        self._top_values = self._declared(top.part("values"))
        self._top = top
        self._defaults = list(_sections(top.part("defaults"), "the defaults"))
        self.job_names = self._declared(top["jobs"])
        self.jobs = {name: self._job(name, top["jobs"].part(name), top["jobs"].lines[name]) for name in self.job_names}
        for name, own in top["jobs"].items():
            if own and own.get("launches"):
                self.jobs[name] = self._with_launches(self.jobs[name], own)
        self.value_names = Names(name for job in self.jobs.values() for name in job.values)
        self._require_values(_formulas_in(top), self.value_names)

    def refusal(self, line: int, problem: str) -> TableError:
        return TableError(f"{self.path}, line {line}: {problem}")

    def _declared(self, mapping: WithLines) -> Names:
        names = Names(mapping)
        for name in mapping:
            if names.find(name) != name:
                raise self.refusal(mapping.lines[name], f"{name} and {names.find(name)} differ only in letter case.")
        return names

    def _job(self, name: str, own: WithLines, line: int) -> JobRules:
        sections = [*self._defaults, *_sections(own, f"the job {name}")]
        programs = self._declared(own.part("programs"))
        formulas = self._formulas([section for section, _ in sections])
        values = self._values_of([section for section, _ in sections], formulas)
        rules = [TableRule({}, 1, self._values(self._top, "the table's values", values), {}, {}, {})]
        for position, (section, source) in enumerate(sections):
            if position >= len(self._defaults) and len(programs) > 1:
                for key in filter(section.__contains__, ("ranks", "nodes")):
                    problem = f"{key}: {name} has several programs. Give the {key} of each under 'programs'."
                    raise self.refusal(section.lines[key], problem)
            rules.append(self._rule(section, source, programs, values))
        in_arithmetic = (typed for formula, _ in formulas for typed in formula.names)
        used = {*(choice for rule in rules for choice in rule.condition), *map(self.choice_names.find, in_arithmetic)}
        choices = tuple(choice for choice in self.choices if choice in used)
        return JobRules(name, line, programs or Names([name]), values, choices, tuple(rules))

    def _with_launches(self, job: JobRules, own: WithLines) -> JobRules:
        line, launches = own.lines["launches"], []
        for section, _ in _sections(own, job.name):
            if sizes := [key for key in (*OF_A_PROGRAM, *POLICY, "programs") if key in section]:
                raise self.refusal(
                    section.lines[sizes[0]], f"{sizes[0]}: give it to each of the launches of {job.name}."
                )
        for typed in own["launches"]:
            if (name := self.job_names.find(typed)) is None:
                raise self.refusal(line, f"launches: there is no job {typed!r}. {self.job_names.advice(typed)}")
            if self._top["jobs"].part(name).get("launches"):
                raise self.refusal(line, f"launches: {name} has launches of its own. List those here.")
            launches.append(self.jobs[name])
        used = {choice for each in (job, *launches) for choice in each.choices}
        return replace(job, launches=tuple(launches), choices=tuple(filter(used.__contains__, self.choices)))

    def _formulas(self, sections: list[WithLines]) -> list[tuple[Formula, int]]:
        """Those of these sections, and those at the top of the table that they reach, each with its line."""
        found = [pair for section in sections for pair in _formulas_in(section)]
        reached = set()
        for formula, _ in found:  # grows as it is walked
            for name in map(self._top_values.find, formula.names):
                if name is not None and name not in reached:
                    reached.add(name)
                    found.append((self._top["values"][name], self._top["values"].lines[name]))
        return found

    def _values_of(self, sections: list[WithLines], formulas: list[tuple[Formula, int]]) -> Names:
        """One that the top of the table lacks must be used, or it would be a misspelling that changes nothing."""
        given = [mapping for section in (self._top, *sections) if (mapping := section.get("values"))]
        values = Names(name for mapping in given for name in mapping)
        used = Names(typed for formula, _ in (*formulas, *_formulas_in(self._top)) for typed in formula.names)
        for mapping in given:
            for name in self._declared(mapping):
                if self.choice_names.find(name):
                    raise self.refusal(mapping.lines[name], f"values.{name}: is the name of a choice too. Rename one.")
                is_of_defaults = mapping is self._top.part("defaults").get("values")
                if not (self._top_values.find(name) or used.find(name) or is_of_defaults):
                    raise self.refusal(
                        mapping.lines[name],
                        f"values.{name}: is not among the values at the top of the table, and no arithmetic of the job "
                        f"uses it. {Names([*self._top_values, *used]).advice(name)}",
                    )
        self._require_values(formulas, values)
        return values

    def _require_values(self, formulas: Iterable[tuple[Formula, int]], values: Names) -> None:
        for formula, line in formulas:
            for typed in formula.names:
                if not values.find(typed) and not self.choice_names.find(typed):
                    raise self.refusal(line, f"{formula.text}: there is no value {typed!r}. {values.advice(typed)}")

    def _values(self, section: WithLines, source: str, values: Names) -> SettingsByKey:
        given = section.part("values")
        return {values.find(name) or name: Setting(given[name], given.lines[name], source) for name in given}

    def _rule(self, section: WithLines, source: str, programs: Names, values: Names) -> TableRule:
        condition = self._condition(section.part("if"))
        if "if" in section and not (condition and len(section) > 1):
            lacks = "no settings. Put them in the same item, with no dash of their own" if condition else "no condition"
            raise self.refusal(section.lines["if"], f"if: this rule has {lacks}.")
        if condition:
            source += ", if " + " and ".join(f"{key}={'/'.join(section['if'][key])}" for key in section["if"])
        by_program = {}
        for typed in section.part("programs"):
            if (name := programs.find(typed)) is None:
                problem = f"programs.{typed}: is not among the job's own 'programs'. {programs.advice(typed)}"
                raise self.refusal(section["programs"].lines[typed], problem)
            by_program[name] = self._settings(section["programs"].part(typed), OF_A_PROGRAM, source)
        return TableRule(
            condition,
            section.lines.get("if", 1),
            self._values(section, source, values),
            self._settings(section, {**OF_A_CARD, **POLICY}, source),
            self._settings(section, OF_A_PROGRAM, source),
            by_program,
        )

    def _settings(self, section: WithLines, keys: Mapping[str, object], source: str) -> SettingsByKey:
        for key, rival in RIVALS.items():
            if section.get(key) is not None and section.get(rival) is not None:
                raise self.refusal(section.lines[rival], f"{rival}: stands beside {key}. Keep one.")
        return {key: Setting(value, section.lines[key], source) for key, value in section.items() if key in keys}

    def _condition(self, given: WithLines) -> dict[str, frozenset[str]]:
        condition = {}
        for typed in self._declared(given):
            line = given.lines[typed]
            if typed.lower() == SITE:
                condition[SITE] = frozenset(map(site_name, given[typed]))
                for site in condition[SITE]:
                    self.site_mentions.setdefault(site, line)
            elif choice := self.choice_names.find(typed):
                allowed = self.choices[choice]
                if wrong := [value for value in given[typed] if not allowed.find(value)]:
                    raise self.refusal(line, f"if.{typed}: {wrong[0]!r} is not a choice. {allowed.advice(wrong[0])}")
                condition[choice] = frozenset(allowed.find(value) or value for value in given[typed])
            else:
                advice = Names([*self.choices, SITE]).advice(typed)
                raise self.refusal(line, f"if.{typed}: is not among the table's choices. {advice}")
        return condition


def _sections(owner: WithLines, title: str) -> Iterator[tuple[WithLines, str]]:
    """A job or the defaults, and then each of its rules."""
    yield owner, title
    for number, rule in enumerate(owner.get("rules") or (), 1):
        yield rule, f"rule {number} of {title}"


def _formulas_in(section: WithLines) -> Iterator[tuple[Formula, int]]:
    programs = section.part("programs")
    for mapping in (section, section.part("values"), *map(programs.part, programs)):
        yield from ((value, mapping.lines[key]) for key, value in mapping.items() if isinstance(value, Formula))
