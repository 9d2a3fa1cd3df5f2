"""One job of a table, for one site and one set of choices: its ranks, its numbers and its card."""

import functools
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from mpirun_kit.errors import InvalidRunArgument, InvalidValue, TableError
from mpirun_kit.expr.arguments import THREADS, shown
from mpirun_kit.expr.build import mpi, mpirun, openmp
from mpirun_kit.expr.commands import Runner
from mpirun_kit.expr.ranks import MPIRank, MPIRanks, distinct
from mpirun_kit.launch import cards
from mpirun_kit.launch.plan import Plan, table
from mpirun_kit.placement.counts import AS_INHERITED, thread_count
from mpirun_kit.placement.layout import Group
from mpirun_kit.table.arithmetic import Formula
from mpirun_kit.table.offline import SitePlanner
from mpirun_kit.table.resolve import CardSettings, Program, ResolvedJob
from mpirun_kit.table.rules import Setting, TableFile
from mpirun_kit.units import brief, clock_text, counted, size, size_text

_IN_A_RANK = {  # the field of a rank for each key of a program
    "threads": "openmp",
    "cpus": "cpus_each",
    "gpus": "gpus_each",
    "ppn": "per_node",
    "memory": "memory_each",
    "prefix": "prefix_words",
    "modules": "module_names",
}
_KEYS = (
    *("name", "site", "choices", "values", "ranks", "nodes", "time", "queue", "qos", "account", "exclusive"),
    *("node_memory", "directives", "programs"),
)


class TableJob:
    """What ``load_table(...).job(...)`` gives. The keys of ``mpirun-kit table NAME --json`` are its attributes."""

    def __init__(self, file: TableFile, resolved: ResolvedJob, planner: SitePlanner) -> None:
        self._file = file
        self.resolved = resolved
        self._planner = planner
        self.name = resolved.rules.name
        self.site = resolved.selection.site
        made = resolved.selection.choices
        self.choices = {name: made[name] for name in resolved.rules.choices if name in made}
        self.values = resolved.values
        self.time = resolved.card.time
        self.queue = resolved.card.queue
        self.qos = resolved.card.qos
        self.account = resolved.card.account
        self.node_memory = resolved.card.node_memory
        self.directives = list(resolved.card.directives)

    def __repr__(self) -> str:
        return f"<the job {self.resolved}>"

    # Expressions.

    def ranks_for(self, program: Any = None, /, **programs: Any) -> MPIRanks:
        """The job's ranks, given one rank of each program by its name. A job's only program needs no name.

        What you have set on a rank, such as its threads or its count, beats the table.
        """
        names = self.resolved.rules.programs
        if program is not None:
            if programs or len(names) > 1:
                raise InvalidRunArgument(f"Give each program of {self.name} by its name: {', '.join(names)}.")
            programs = dict.fromkeys(names, program)
        if unknown := [typed for typed in programs if not names.find(typed)]:
            raise InvalidRunArgument(f"The job {self.name} has no program {unknown[0]!r}. {names.advice(unknown[0])}")
        given = {names.find(typed): mpi(each) for typed, each in programs.items()}
        if missing := [name for name in self.programs_in_use if name not in given]:
            raise InvalidRunArgument(f"The job {self.name} also needs {missing[0]}=, as in {missing[0]}=mpi('./prog').")
        sized = {name: self._with_settings(name, given[name]) for name in names if name in given}
        on_gpu_nodes = any(rank.gpus_each for rank in sized.values())
        parts = [self._counted(name, rank, given[name], on_gpu_nodes) for name, rank in sized.items()]
        if not any(part.nranks() for part in parts):
            raise self._file.refusal(self.resolved.rules.line, f"{self.resolved} has 0 ranks. Give it one or more.")
        return sum(parts[1:], parts[0])

    @property
    def programs_in_use(self) -> list[str]:
        """A program with 0 ranks is switched off."""
        return [name for name, program in self.resolved.programs.items() if program.ranks != 0]

    def _with_settings(self, name: str, given: MPIRanks) -> MPIRank:
        ranks = list(distinct(given)) if given.nranks() else [MPIRank((name,))]
        if len(ranks) > 1:
            raise InvalidRunArgument(f"{name}= takes ranks of one program, not {brief(shown(given))}.")
        [own], program = ranks, self.resolved.programs[name]
        has_threads = own.openmp is not None or THREADS in dict(own.environ)
        environ = {key: value for key, value in program.env if not (has_threads and key == THREADS)}
        rank = own.env(**{**environ, **dict(own.environ)}) if environ else own
        if program.threads and not has_threads:
            rank = openmp(rank, program.threads)
        assert isinstance(rank, MPIRank)
        return replace(
            rank,
            cpus_each=own.cpus_each or program.cpus or 0,
            gpus_each=own.gpus_each or program.gpus or 0,
            per_node=own.per_node or program.ppn or 0,
            memory_each=own.memory_each or (size(program.memory, "memory") if program.memory else 0),
            prefix_words=own.prefix_words or program.prefix,
            module_names=own.module_names or program.modules,
        )

    def _counted(self, name: str, rank: MPIRank, given: MPIRanks, on_gpu_nodes: bool) -> MPIRanks:
        program = self.resolved.programs[name]
        if not isinstance(given, MPIRank):
            return rank * given.nranks()
        if program.ranks is None:
            which = f"{name} in " if name != self.name else ""
            problem = f"no rule gives the ranks of {which}{self.resolved}. Add one, or give the job 'ranks' of its own."
            raise self._file.refusal(self.resolved.rules.line, problem)
        if not program.fill_nodes:
            return rank * program.ranks
        cpus = rank.cpus_each or self._threads_of(rank)
        each = rank.per_node or self._planner.ranks_on_a_node(cpus, rank.gpus_each, rank.memory_each, on_gpu_nodes)
        return rank.rpn(each) * (-(-program.ranks // each) * each)

    def _threads_of(self, rank: MPIRank) -> int:
        stated = dict(rank.environ).get(THREADS)
        if stated == AS_INHERITED or (rank.openmp == 0 and not stated):
            stated = self._planner.machine.environ.get(THREADS)
        return thread_count(stated) if stated else rank.openmp or 1

    # Numbers.

    def plan_offline(self, launch: Runner) -> Plan:
        """For nodes as the site describes them."""
        [stage] = launch.stages
        assert stage.job is not None
        return self._planner.plan(stage, any(rank.gpus_each for rank in distinct(stage.job.ranks)))

    @functools.cached_property
    def planned(self) -> Plan:
        """With its programs' names in place of programs."""
        return self.plan_offline(mpirun(self.ranks_for(**{name: mpi(name) for name in self.programs_in_use})))

    @functools.cached_property
    def programs(self) -> dict[str, dict[str, Any]]:
        layout = self.planned.details.layout
        assert layout is not None
        groups = {group.argv[0]: group for group in layout.groups}
        return {name: _numbers(program, groups.get(name)) for name, program in self.resolved.programs.items()}

    @property
    def ranks(self) -> int:
        return sum(int(program["ranks"]) for program in self.programs.values())

    @property
    def nodes(self) -> int:
        return self.planned.nodes

    @property
    def exclusive(self) -> bool:
        """Whether its card asks for whole nodes."""
        return cards.takes_whole_nodes(self.planned.details, self.exclusive_asked, self.node_memory)

    @property
    def exclusive_asked(self) -> bool | None:
        return self.resolved.card.exclusive

    @property
    def threads(self) -> int:
        return self._of_only_program("threads")

    @property
    def ppn(self) -> int:
        """The ranks on its fullest node."""
        return self._of_only_program("ppn")

    def _of_only_program(self, key: str) -> int:
        if len(self.programs) > 1:
            raise AttributeError(f"The job {self.name} has several programs. Read .programs[NAME][{key!r}].")
        [program] = self.programs.values()
        return int(program[key])

    def as_dict(self) -> dict[str, Any]:
        """What ``--json`` prints."""
        keys = (*_KEYS[:5], "threads", "ppn", *_KEYS[5:]) if len(self.programs) == 1 else _KEYS
        return {key: getattr(self, key) for key in keys}

    # The card.

    def wishes(self, directives: Iterable[str] = (), **given: Any) -> cards.Wishes:
        """The table's, under those of ``given`` that are not None."""
        if unknown := given.keys() - {*CardSettings._fields, "name"}:
            raise InvalidRunArgument(f"card() has no keyword {min(unknown)}=. It takes those of a plan's card().")
        settings = {**self.resolved.card._asdict(), "name": self.name}
        settings.update({key: value for key, value in given.items() if value is not None})
        if settings["time"] is None:
            raise self._file.refusal(self.resolved.rules.line, f"{self.resolved} has no 'time', which a card needs.")
        settings["directives"] = cards.overlaid(self.directives, cards.directives_from(directives))
        return cards.Wishes(**settings)

    def card(self, time: float | str | None = None, **given: Any) -> str:
        """The header of its job script. The keywords are those of a plan's ``card``, and beat the table."""
        return cards.header(self.planned.details, self.wishes(time=time, **given))

    # Where the numbers come from.

    def sources(self, given: Mapping[str, MPIRanks] | None = None) -> list[tuple[str, str, str]]:
        """Each setting with its value, and the rule that gave it. ``given`` is what was passed to ``ranks_for``."""
        resolved = self.resolved
        rows = []
        for name, value in resolved.own_values.items():
            if any(typed.lower() == name.lower() for typed in resolved.selection.values):
                rows.append((name, str(value), "set on the command line or in job()"))
            else:
                rows.append((name, str(value), _source(resolved.value_sources[name])))
        for name in resolved.programs:
            rows += self._program_sources(name, (given or {}).get(name))
        card = {**resolved.card._asdict(), "time": self.time and clock_text(self.time)}
        return rows + [(key, _text(card[key]), _source(each)) for key, each in resolved.card_sources.items()]

    def _program_sources(self, name: str, given: MPIRanks | None) -> Iterator[tuple[str, str, str]]:
        program = self.resolved.programs[name]._asdict()
        beaten: dict[str, Any] = {}
        if given is not None and given.nranks():
            own = next(distinct(given))
            beaten = {key: getattr(own, field) for key, field in _IN_A_RANK.items() if getattr(own, field)}
            beaten |= {"memory": size_text(own.memory_each)} if own.memory_each else {}
            beaten |= {"threads": "env"} if dict(own.environ).get(THREADS) == AS_INHERITED else {}
            beaten |= {} if isinstance(given, MPIRank) else {"ranks": given.nranks(), "fill_nodes": False}
        for key, setting in self.resolved.program_sources[name].items():
            label = key if len(self.resolved.programs) == 1 else f"{name}.{key}"
            if key in beaten:
                yield label, _text(beaten[key]), f"the command line, over line {setting.line}"
            else:
                yield (
                    label,
                    _text([name for name, _ in program[key]] if key == "env" else program[key]),
                    _source(setting),
                )

    def explain(self, given: Mapping[str, MPIRanks] | None = None) -> str:
        """Which rule gave each number."""
        rows = self.sources(given)
        return "\n".join([f"Table {self._file.path}, for {self.resolved}", *table(rows, most=len(rows))])

    # As a farm.

    def for_farm(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords of ``run_files``, for one line at a time on each rank's CPUs. Those ``given`` beat the table."""
        if len(names := self.programs_in_use) != 1:
            raise TableError(
                f"A farm takes a job of one program, and {self.name} has {counted(len(names), 'program')}."
            )
        program = self.resolved.programs[names[0]]._asdict()
        keys = "threads", "cpus", "gpus", "memory", "prefix", "modules"
        options = {key: program[key] if given[key] in (None, []) else given[key] for key in keys}
        options["env"] = {**dict(program["env"]), **given["env"]}
        if given["slots"] is None and any(map(self.resolved.rules.gives_ranks, names)):
            ranks = self.ranks_for(**{names[0]: mpi(names[0])}).nranks()
            options["slots"] = ranks * (options["cpus"] or options["threads"] or 1)
        return options

    def names_for(self, count: int) -> list[str]:
        """Those of the programs on a command line, which may leave out the ones that are switched off."""
        for names in (list(self.resolved.programs), self.programs_in_use):
            if len(names) == count:
                return names
        names = self.programs_in_use
        raise InvalidValue(
            f"The job {self.name} has {counted(len(names), 'program')} ({', '.join(names)}), and the command line "
            f"has {count}. Give them in that order, with a lone : between them."
        )


def _numbers(program: Program, group: Group | None) -> dict[str, Any]:
    """A program that is switched off has no group."""
    return {
        "ranks": group.ranks if group else 0,
        "threads": group.threads if group else program.threads or 1,
        "cpus": group.cpus if group else program.cpus or program.threads or 1,
        "gpus": program.gpus or 0,
        "ppn": max(span.ranks for span in group.spans) if group else 0,
        "nodes": len(group.spans) if group else 0,
        "first_rank": group.first if group else None,
        "memory": program.memory,
        "env": dict(program.env),
        "prefix": list(program.prefix),
        "modules": list(program.modules),
    }


def _text(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return brief(shlex.join(value), 100)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _source(setting: Setting) -> str:
    is_arithmetic = isinstance(setting.value, Formula) and not setting.value.text.isdigit()
    return f"line {setting.line}, {setting.source}" + (f": {setting.value.text}" if is_arithmetic else "")
