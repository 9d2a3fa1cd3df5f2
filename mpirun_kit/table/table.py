"""A loaded job table: it finds a job, and the site and the choices to size it for."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mpirun_kit.cluster.site_files import known_sites, recognised_among
from mpirun_kit.errors import InvalidValue, SiteError, TableError
from mpirun_kit.expr.commands import Target
from mpirun_kit.table.job import JobOfLaunches, SitePlanner, TableJob
from mpirun_kit.table.keys import SITE
from mpirun_kit.table.resolve import ResolvedJob, Selection
from mpirun_kit.table.rules import JobRules, Names, TableFile, site_name

TABLE_VARIABLE = "MPIRUN_KIT_TABLE"
MAX_COMBINATIONS = 1_000_000
_FINDS_SITES = ("HOME", "XDG_CONFIG_HOME", "PATH")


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
