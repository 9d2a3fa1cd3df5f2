"""Applies a job's rules for one site and one set of choices, and does the arithmetic. Pure."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from mpirun_kit.errors import InvalidValue, TableError
from mpirun_kit.expr.arguments import THREADS, Variables
from mpirun_kit.launch.cards import Wishes
from mpirun_kit.table.keys import (
    POLICY,
    RIVALS,
    SITE,
    Formula,
    JobRules,
    Setting,
    SettingsByKey,
    TableFile,
    TableRule,
    parse,
)
from mpirun_kit.units import brief

MAX_CHAIN = 50  # of values that are each made from the next
_LEAST = {"ranks": 0, "threads": 1, "cpus": 1, "gpus": 0, "ppn": 1, "nodes": 0, "spares": 0, "relaunch": 0}


class ProgramSettings(NamedTuple):
    """What the table gives one program. None is for what it leaves open."""

    ranks: int | None = None
    threads: int | None = None
    cpus: int | None = None
    gpus: int | None = None
    ppn: int | None = None
    memory: str | None = None
    env: Variables = ()
    prefix: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    fill_nodes: bool = False
    trust_exit: bool = False
    nodes: int | None = None  # in place of ``ranks``


class Selection(NamedTuple):
    """One site, with choices and with values that replace the table's. ``unusable`` says why a choice is not made."""

    site: str
    choices: Mapping[str, str]
    values: Mapping[str, int] = {}
    unusable: Mapping[str, str] = {}
    environ: Mapping[str, str] | None = None  # None in a listing, which shows a variable's name in place of its value


class ResolvedJob:
    """A job's settings under one selection. The ``..._sources`` say where the table gives each.

    ``own_values`` are those of ``values`` that the job uses or sets.
    """

    def __init__(self, table: TableFile, job: JobRules, selection: Selection) -> None:
        self._table = table
        self.rules = job
        self.selection = selection
        self.value_sources: dict[str, Setting] = {}
        self.card_sources: dict[str, Setting] = {}
        self.program_sources: dict[str, dict[str, Setting]] = {name: {} for name in job.programs}
        for rule in filter(self._matches, job.rules):
            _apply(self.value_sources, rule.values, rivals={})
            _apply(self.card_sources, rule.card)
            for program, settings in self.program_sources.items():
                _apply(settings, rule.every_program)
                _apply(settings, rule.programs.get(program, {}))
        self.values = {own: value for typed, value in selection.values.items() if (own := job.values.find(typed))}
        self._open: list[str] = []
        self.settings = {key: self._final(key, setting) for key, setting in self.card_sources.items()}
        self.policy = {key: value for key, value in self.settings.items() if key in POLICY}
        self.card = Wishes(**{key: value for key, value in self.settings.items() if key in Wishes._fields})
        if variable := self.settings.get("account_from"):
            account = f"${variable}" if selection.environ is None else selection.environ.get(variable, "").strip()
            self.card = self.card._replace(account=account or None)
        self.programs = {name: self._program(name, settings) for name, settings in self.program_sources.items()}
        for name in (
            name for name, setting in self.value_sources.items() if setting is not job.rules[0].values.get(name)
        ):
            self._evaluate(self.value_sources[name]._replace(value=parse(name)))
        self.own_values = {name: self.values[name] for name in job.values if name in self.values}
        for name in self.value_sources:
            with contextlib.suppress(InvalidValue, TableError):  # it may be made from what only another job has
                self._open.clear()
                self._value_of(name)
        self.values = {name: self.values[name] for name in job.values if name in self.values}

    def __str__(self) -> str:
        choices = self.selection.choices
        made = " ".join(f"{name}={choices[name]}" for name in self.rules.choices if name in choices)
        return f"{self.rules.name} on the site {self.selection.site}" + (f" with {made}" if made else "")

    def _matches(self, rule: TableRule) -> bool:
        open_choices = []
        for key, wanted in rule.condition.items():
            made = self.selection.site if key == SITE else self.selection.choices.get(key)
            if made is None:
                open_choices.append(key)
            elif made not in wanted:
                return False
        if open_choices:
            raise self._table.refusal(rule.line, self._unmade(open_choices[0]))
        return True

    def _unmade(self, choice: str) -> str:
        why = self.selection.unusable.get(choice, "it has no value")
        allowed = brief(", ".join(self._table.choices[choice]), 1000)
        return (
            f"the job {self.rules.name} depends on the choice {choice}, and {why}. "
            f"Export it, or set it, to one of: {allowed}."
        )

    def _program(self, name: str, settings: SettingsByKey) -> ProgramSettings:
        program = ProgramSettings(**{key: self._final(key, each) for key, each in settings.items()})
        stated = dict(program.env).get(THREADS)
        if program.threads and stated not in (None, str(program.threads)):
            problem = f"{self} has threads: {program.threads} and {THREADS}={stated}. Give 'threads' alone."
            raise self._table.refusal(settings["threads"].line, problem)
        if program.nodes == 0:
            return program._replace(ranks=0)
        if program.ranks is None and not self.rules.gives_ranks(name):
            return program._replace(ranks=1)
        return program

    def _final(self, key: str, setting: Setting) -> Any:
        if not isinstance(setting.value, Formula):
            return _frozen(setting)
        count, least = self._evaluate(setting), _LEAST.get(key, 1)
        if count < least:
            problem = f"{key}: {setting.value.text} is {count} for {self}, and must be at least {least}."
            raise self._table.refusal(setting.line, problem)
        return count

    def _evaluate(self, setting: Setting) -> int:
        formula: Formula = setting.value
        try:
            operands = {name: self._value_of(name) for name in formula.names}
            return formula.value(operands.__getitem__)
        except InvalidValue as error:
            raise self._table.refusal(setting.line, str(error)) from None

    def _value_of(self, typed: str) -> int:
        if choice := self._table.choice_names.find(typed):
            return self._number_chosen(choice)
        name = self.rules.values.find(typed) or typed
        if name not in self.values:
            if name not in self.value_sources:
                raise InvalidValue(f"no rule gives {name} a value for {self}. Give it one under 'values'.")
            if name in self._open or len(self._open) >= MAX_CHAIN:
                how = "itself" if name in self._open else f"a chain of more than {MAX_CHAIN} values"
                raise InvalidValue(f"{name} is made from {how}: {brief(' -> '.join([*self._open, name]))}.")
            self._open.append(name)
            self.values[name] = self._evaluate(self.value_sources[name])
            self._open.pop()
        return self.values[name]

    def _number_chosen(self, choice: str) -> int:
        if (made := self.selection.choices.get(choice)) is None:
            raise InvalidValue(self._unmade(choice))
        if not (made.isascii() and made.isdigit() and len(made) < 18):
            raise InvalidValue(f"the choice {choice} is {made!r}, which is no whole number. Let a rule give a value.")
        return int(made)


def _apply(settings: dict[str, Setting], later: SettingsByKey, rivals: Mapping[str, str] = RIVALS) -> None:
    """Apply a later rule's settings. Mappings are merged, and anything else is replaced."""
    for key, setting in later.items():
        if setting.value is None:
            settings.pop(key, None)
        elif isinstance(setting.value, dict) and key in settings:
            settings[key] = setting._replace(value={**settings[key].value, **setting.value})
        else:
            settings[key] = setting
            settings.pop(rivals.get(key, ""), None)


def _frozen(setting: Setting) -> Any:
    value = setting.value
    if isinstance(value, dict):
        return tuple(sorted(value.items()))
    return tuple(value) if isinstance(value, list) else value
