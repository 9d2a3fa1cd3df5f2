"""A loaded job table, and one of its jobs for a site and a set of choices: its ranks, its numbers and its card."""

import contextlib
import functools
import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

from mpirun_kit.cluster.machine import Choice, Machine, NodeShape
from mpirun_kit.cluster.plugin_api.launcher import Request
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.cluster.plugin_api.scheduler import Card, Scheduler
from mpirun_kit.cluster.site_files import known_sites, recognised_among
from mpirun_kit.errors import InvalidRunArgument, InvalidValue, MPIDisabled, SiteError, TableError, Unsupported
from mpirun_kit.expr.arguments import THREADS, shown
from mpirun_kit.expr.build import mpi, mpirun, openmp
from mpirun_kit.expr.commands import Runner, Target
from mpirun_kit.expr.ranks import MPIRank, MPIRanks, distinct, side_by_side
from mpirun_kit.launch import cards
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.render import plan_launch
from mpirun_kit.placement.allocation import Allocation
from mpirun_kit.placement.layout import AS_INHERITED, Group, ranks_that_fit, thread_count
from mpirun_kit.table.keys import COMMAND_LINE, OF_A_CARD, RIVALS, SITE, JobRules, Names, Setting, TableFile, site_name
from mpirun_kit.table.resolve import ProgramSettings, ResolvedJob, Selection
from mpirun_kit.units import brief, counted, size

_KEYS = """name site choices values ranks threads ppn nodes time queue qos account exclusive node_memory directives
    programs"""
_OPTIONS = ("ranks", "threads", "cpus", "gpus", "ppn", "memory", "prefix", "modules", "trust_exit")  # of a program

TABLE_VARIABLE = "MPIRUN_KIT_TABLE"
MAX_COMBINATIONS = 1_000_000
_FINDS_SITES = ("HOME", "XDG_CONFIG_HOME", "PATH")


class SitePlanner:
    """Plans for a site as its file describes it. If that gives no node's size, this job or this machine does."""

    def __init__(self, target: Target, environ: Mapping[str, str]) -> None:
        self.machine = Machine.find(target, environ)
        self._allocations: dict[bool, Allocation] = {}

    @property
    def site_name(self) -> str:
        return self.machine.site.name or "none"

    @functools.cached_property
    def _choice(self) -> Choice:
        try:
            return self.machine.choose()
        except MPIDisabled:
            scheduler = self.machine.site.scheduler
            if own := [each for each in registry().launchers() if scheduler and each.scheduler == scheduler]:
                return Choice(own[0], "it is the scheduler's own", None)
            raise

    def _allocation(self, gpus: bool) -> Allocation:
        if gpus not in self._allocations:
            machine = self.machine
            shape = NodeShape.of(machine.site, machine.target, machine.environ, gpus)
            if shape.cores:
                found = shape.imagine(machine.site.scheduler or machine.job.scheduler, None)
            else:
                found = machine.allocation(gpus=gpus)
            if found.imagined and not found.counted:
                raise SiteError(f"The size of a node of the site {self.site_name} is not known. Give it 'cores'.")
            self._allocations[gpus] = found
        return self._allocations[gpus]

    def ranks_on_a_node(self, cpus: int, gpus: int, memory: int, on_gpu_nodes: bool) -> int:
        """How many such ranks fill one. A rank that fits on none counts as filling it, and its plan is refused."""
        host = self._allocation(on_gpu_nodes).hosts[0]
        return max(1, min(ranks_that_fit(host, cpus, gpus, memory), host.core_count // cpus))

    def plan(self, launch: Runner) -> Plan:
        """Plan a launch without loading a module or looking at a program."""
        [stage] = launch.stages
        assert stage.job is not None
        gpus = any(rank.gpus_each for rank in distinct(stage.job.ranks))
        request = Request(folder=".", allocation=self._allocation(gpus), is_offline=True)
        return plan_launch(stage, self.machine, self._choice, request)


class TableJob:
    """What ``load_table(...).job(...)`` gives. The keys of ``mpirun-kit table NAME --json`` are its attributes."""

    def __init__(self, file: TableFile, resolved: ResolvedJob, planner: SitePlanner) -> None:
        self._file = file
        self.path = file.path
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
        self.spares = resolved.card.spares
        self.launches: list[TableJob] = []
        self.given: dict[str, MPIRanks] = {}  # each program as a command line has it

    def __repr__(self) -> str:
        return f"<the job {self.resolved}>"

    @property
    def policy(self) -> dict[str, Any]:
        """The keywords that its policy gives ``checkrun``."""
        from mpirun_kit.watch.watcher import Watch

        given = dict(self.resolved.policy)
        own = {key: given.pop(key) for key in ("stall", "on_hang", "watch_file") if key in given}
        for key, needed in (*((key, "watch") for key in own), ("relaunch", "prepare")):
            if self.resolved.policy.get(key) and needed not in given:
                raise self._file.refusal(
                    self.resolved.card_sources[key].line, f"{key}: {self.resolved} needs '{needed}' too."
                )
        if "watch" in given:
            given["watch"] = Watch(given["watch"], files=own.pop("watch_file", ()), **own)
        return {"relaunch": 0, **given} if "prepare" in given else given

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
        return side_by_side(parts)

    @property
    def programs_in_use(self) -> list[str]:
        """The names of its programs, without those that are switched off by 0 ranks."""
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
            trusts_exit=own.trusts_exit or program.trust_exit,
        )

    def _counted(self, name: str, rank: MPIRank, given: MPIRanks, on_gpu_nodes: bool) -> MPIRanks:
        program = self.resolved.programs[name]
        if not isinstance(given, MPIRank):
            return rank * given.nranks()
        if program.ranks is None and program.nodes is None:
            which = f"{name} in " if name != self.name else ""
            problem = f"no rule gives the ranks of {which}{self.resolved}. Add one, or give the job 'ranks' of its own."
            raise self._file.refusal(self.resolved.rules.line, problem)
        if program.ranks is not None and not program.fill_nodes:
            return rank * program.ranks
        cpus = rank.cpus_each or self._threads_of(rank)
        each = rank.per_node or self._planner.ranks_on_a_node(cpus, rank.gpus_each, rank.memory_each, on_gpu_nodes)
        return rank.rpn(each) * (each * (program.nodes or -(-(program.ranks or 0) // each)))

    def _threads_of(self, rank: MPIRank) -> int:
        stated = dict(rank.environ).get(THREADS)
        if stated == AS_INHERITED or (rank.openmp == 0 and not stated):
            stated = self._planner.machine.environ.get(THREADS)
        return thread_count(stated) if stated else rank.openmp or 1

    # Numbers.

    def plan_offline(self, launch: Runner) -> Plan:
        """Plan a launch for nodes as the site describes them."""
        return self._planner.plan(launch)

    @functools.cached_property
    def launch(self) -> Runner:
        """Its launch, with its programs' names in place of programs."""
        ranks = self.ranks_for(**{name: mpi(name) for name in self.programs_in_use})
        return mpirun(ranks, mpiimpl=self._planner.machine.target)

    @functools.cached_property
    def planned(self) -> Plan:
        return self.plan_offline(self.launch)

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
        return any(cards.takes_whole_nodes(job.planned.details, self.resolved.card) for job in self.launches or [self])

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
        keys = [key for key in _KEYS.split() if len(self.programs) == 1 or key not in ("threads", "ppn")]
        more = {"spares": self.spares, "policy": self.resolved.policy, "launches": [job.name for job in self.launches]}
        return {key: getattr(self, key) for key in keys} | {key: value for key, value in more.items() if value}

    # The card.

    def wishes(self, directives: Iterable[str] = (), **given: Any) -> cards.Wishes:
        """What the table asks of a card, under those of ``given`` that are not None."""
        if unknown := given.keys() - set(cards.Wishes._fields):
            raise InvalidRunArgument(f"card() has no keyword {min(unknown)}=. It takes those of a plan's card().")
        wishes = self.resolved.card._replace(**{key: value for key, value in given.items() if value is not None})
        if wishes.time is None:
            raise self._file.refusal(self.resolved.rules.line, f"{self.resolved} has no 'time', which a card needs.")
        if wishes.account is None and (source := self.resolved.card_sources.get("account_from")):
            raise self._file.refusal(source.line, f"account_from: the variable {source.value} is not set. Export it.")
        return wishes._replace(directives=cards.overlaid(self.directives, cards.directives_from(directives)))

    def card(self, time: float | str | None = None, **given: Any) -> str:
        """The header of its job script. The keywords are those of a plan's ``card``, and beat the table."""
        return self.card_for(self.planned, time=time, **given)

    def card_for(self, planned: Plan, **given: Any) -> str:
        """The header for a plan. The job's name is only a default, which gives way to a directive."""
        wishes = self.wishes(**given)
        if wishes.name is None:
            with contextlib.suppress(Unsupported):
                return self.write_card(planned, wishes._replace(name=self.name))[0]
        return self.write_card(planned, wishes)[0]

    def write_card(self, planned: Plan, wishes: cards.Wishes) -> tuple[str, Scheduler, Card]:
        return cards.write(planned.details, wishes, [job.planned.details for job in self.launches])

    # For the command line.

    def overrule(self, name: str, given: MPIRanks, options: Mapping[str, Any]) -> None:
        """Take out a program's settings that options give. Some, such as ``--gpus 0``, leave no mark on its ranks."""
        self.given[name] = given
        stated = {key: options[key] for key in _OPTIONS if options.get(key) is not None and options[key] is not False}
        if "ranks" in stated:
            stated |= {"nodes": "as needed", "fill_nodes": False}
        programs, sources = self.resolved.programs, self.resolved.program_sources[name]
        for key in stated.keys() & sources.keys():
            sources[key] = Setting(stated[key], sources[key].line, COMMAND_LINE)
            programs[name] = programs[name]._replace(**{key: ProgramSettings._field_defaults[key]})

    def count_of(self, name: str) -> int:
        """The ranks that one program of a command line gets."""
        rank = self._with_settings(name, self.given[name])
        return self._counted(name, rank, self.given[name], on_gpu_nodes=bool(rank.gpus_each)).nranks()

    def for_farm(self, line: MPIRanks, given: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords of ``run_files``, for one line at a time on each rank's CPUs. Those ``given`` beat the table."""
        if self.launches:
            self.ranks_for()
        if self.resolved.policy.get("relaunch"):
            raise TableError(
                f"A farm is not relaunched, and {self.name} has 'relaunch'. Set it to 0, and use --retries."
            )
        if len(names := self.programs_in_use) != 1:
            raise TableError(
                f"A farm takes a job of one program, and {self.name} has {counted(len(names), 'program')}."
            )
        [name] = names
        self.overrule(name, line, given)
        rank = self._with_settings(name, line)
        has_threads = rank.openmp or THREADS in dict(rank.environ)
        options = {
            "threads": self._threads_of(rank) if has_threads else None,
            "cpus": rank.cpus_each or None,
            "gpus": rank.gpus_each,
            "memory": rank.memory_each or None,
            "env": dict(rank.environ),
            "prefix": rank.prefix_words,
            "modules": rank.module_names,
        }
        limits = [self.count_of(name)] if self.resolved.rules.gives_ranks(name) else []
        if rank.per_node:  # the farm spreads its slots evenly
            limits.append(rank.per_node * len(self._planner.machine.job.hosts))
        if given["slots"] is None and limits:
            options["slots"] = min(limits) * (rank.cpus_each or self._threads_of(rank))
        return options


class JobOfLaunches(TableJob):
    """A card under which other jobs are launched, one at a time. Its numbers are those of the largest."""

    def __init__(self, file: TableFile, resolved: ResolvedJob, planner: SitePlanner, launches: list[TableJob]) -> None:
        for job in launches:
            for key, setting in job.resolved.card_sources.items():
                is_lacking = key in OF_A_CARD.keys() - {"time", "spares"} and key not in resolved.card_sources
                if is_lacking and RIVALS.get(key) not in resolved.card_sources:
                    raise file.refusal(
                        setting.line,
                        f"{key}: {job.name} runs under the card of {resolved.rules.name}. Give it there too.",
                    )
        if "spares" not in resolved.card_sources:
            resolved.card = resolved.card._replace(spares=max(job.spares for job in launches))
        super().__init__(file, resolved, planner)
        self.launches = launches
        largest = max(launches, key=lambda job: (job.nodes, job.ranks))
        self.launch, self.programs = largest.launch, largest.programs

    def ranks_for(self, program: Any = None, /, **programs: Any) -> NoReturn:
        names = ", ".join(each.name for each in self.launches)
        raise TableError(f"The job {self.name} is a card for several launches. Name one of them: {names}.")


def _numbers(program: ProgramSettings, group: Group | None) -> dict[str, Any]:
    """What ``--json`` says of a program. One that is switched off has no group."""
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
        **({"trust_exit": True} if program.trust_exit else {}),
    }


def load_table(path: str | os.PathLike[str] | None = None) -> "Table":
    """Read a job table. With no path, it is the one that ``MPIRUN_KIT_TABLE`` names."""
    if not (path := path or os.environ.get(TABLE_VARIABLE)):
        raise TableError(f"No job table is named. Give its file, as with --table FILE, or export {TABLE_VARIABLE}.")
    return Table(TableFile(os.fspath(path)))


class Table:
    """The jobs of one file. ``jobs`` and ``sites`` are their names, and ``choices`` has each choice's values."""

    def __init__(self, file: TableFile) -> None:
        self._file = file
        self.jobs = list(file.jobs)
        self.sites = list(file.sites)
        self.choices = {name: list(values) for name, values in file.choices.items()}

    def __repr__(self) -> str:
        return f"<the job table {self._file.path}>"

    def job(self, name: str, /, *, site: str | os.PathLike[str] | None = None, **settings: Any) -> TableJob:
        """One job, sized for this site unless another is named.

        ``settings`` make choices and replace values. A choice that is left out is read from the variable of its name.
        """
        return self.job_for(name, self.target(Target(site=os.fspath(site) if site else None)), settings)

    def target(self, given: Target) -> Target:
        """Put a file of the table's ``sites`` in the target, if it is named or recognised as any other site is."""
        if named := given.site or os.environ.get("MPIRUN_KIT_SITE"):
            listed = self._file.sites.get(named.lower(), "")
        else:
            files = [path for path in self._file.sites.values() if os.path.isabs(path)]
            if lacking := [path for path in files if not os.path.isfile(path)]:
                raise self._file.refusal(
                    self._file.sites_line, f"sites: there is no file {lacking[0]}. Check the path."
                )
            listed = (files and recognised_among(files, os.environ)) or ""
        return replace(given, site=listed) if os.path.isabs(listed) else given

    def job_for(self, name: str, target: Target, settings: Mapping[str, Any]) -> TableJob:
        rules = self._rules_of(name)
        planner = SitePlanner(target, os.environ)
        self._require_known_sites(planner.site_name)
        choices, values = self._split(settings)
        unusable = {}
        for choice, allowed in self._file.choices.items():
            if choice not in choices and (typed := os.environ.get(choice, "").strip()):
                if found := allowed.find(typed):
                    choices[choice] = found
                else:
                    unusable[choice] = f"the variable {choice} is {typed[:80]!r}"
        return self.sized(rules, Selection(planner.site_name, choices, values, unusable, os.environ), planner)

    def sized(self, rules: JobRules, selection: Selection, planner: SitePlanner) -> TableJob:
        if not rules.launches:
            return TableJob(self._file, ResolvedJob(self._file, rules, selection), planner)
        launches = [self.sized(each, selection, planner) for each in rules.launches]
        return JobOfLaunches(self._file, ResolvedJob(self._file, rules, selection), planner, launches)

    def checked(self, rules: JobRules, selection: Selection, planner: SitePlanner) -> TableJob:
        """A job that is known to fit, with a sound policy and a card that its site would take."""
        job = self.sized(rules, selection, planner)
        layout = job.planned.details.layout
        _ = job.policy
        is_under_another_card = job.time is None and any(rules in each.launches for each in self._file.jobs.values())
        if layout is not None and not layout.allocation.local and not is_under_another_card:
            job.card()
        return job

    def combinations(
        self, name: str | None, target: Target, settings: Mapping[str, Any]
    ) -> Iterator[tuple[JobRules, Selection, SitePlanner]]:
        """Each job on each site, under each of the choices that it depends on. No variable has a say."""
        jobs = [self._rules_of(name)] if name else list(self._file.jobs.values())
        choices, values = self._split(settings)
        planners = self._planners(target)
        self._require_known_sites(planners[0].site_name)
        options = {each: [choices[each]] if each in choices else allowed for each, allowed in self.choices.items()}
        total = len(planners) * sum(math.prod(len(options[each]) for each in job.choices) for job in jobs)
        if total > MAX_COMBINATIONS:
            raise TableError(
                f"{self._file.path} has {total:,} combinations of job, site and choices, and the limit is "
                f"{MAX_COMBINATIONS:,}. Name a job, or fix some of them with --site and --set."
            )
        for job, planner in itertools.product(jobs, planners):
            for made in itertools.product(*(options[each] for each in job.choices)):
                yield job, Selection(planner.site_name, dict(zip(job.choices, made, strict=True)), values), planner

    def _planners(self, target: Target) -> list[SitePlanner]:
        if not (target.site or self.sites):
            return [SitePlanner(target, os.environ)]
        environ = {name: os.environ[name] for name in _FINDS_SITES if name in os.environ}
        if target.site:
            return [SitePlanner(self.target(target), environ)]
        try:
            return [SitePlanner(replace(target, site=site), environ) for site in self._file.sites.values()]
        except SiteError as error:
            raise self._file.refusal(self._file.sites_line, f"sites: {error}") from None

    def _rules_of(self, name: str) -> JobRules:
        names = self._file.job_names
        if (found := names.find(str(name))) is None:
            raise TableError(f"{self._file.path} has no job {name!r}. {names.advice(str(name))}")
        return self._file.jobs[found]

    def _require_known_sites(self, current: str) -> None:
        known = Names([*self.sites, *map(site_name, known_sites(os.environ)), current, "none"])
        for site, line in self._file.site_mentions.items():
            if not known.find(site):
                advice = f"{known.advice(site)} A site of your own goes in the table's 'sites'."
                raise self._file.refusal(line, f"if.site: there is no site {site!r}. {advice}")

    def _split(self, settings: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, int]]:
        """The choices, and the values."""
        file = self._file
        choices, values = {}, {}
        for typed, given in settings.items():
            text = str(given).strip()
            if choice := file.choice_names.find(typed):
                if (found := file.choices[choice].find(text)) is None:
                    raise TableError(f"{text!r} is not a {choice} of {file.path}. {file.choices[choice].advice(text)}")
                choices[choice] = found
            elif value := file.value_names.find(typed):
                if not re.fullmatch(r"-?[0-9]{1,18}", text):
                    raise InvalidValue(f"The value {value} takes a whole number, not {text[:80]!r}.")
                values[value] = int(text)
            elif typed.lower() == SITE:
                raise InvalidValue(f"The site is no choice of the table. Write --site {text}.")
            else:
                advice = Names([*file.choice_names, *file.value_names]).advice(typed)
                raise TableError(f"{file.path} has no choice or value {typed!r}. {advice}")
        return choices, values
