"""The commands ``table`` and ``schema``."""

import argparse
import json
import os

from mpirun_kit.cli import common
from mpirun_kit.cluster.schema import json_schema
from mpirun_kit.cluster.site import SITE_FILE
from mpirun_kit.cluster.site_files import choose_site
from mpirun_kit.errors import InvalidValue, MpirunKitError, TableError, warn
from mpirun_kit.expr.commands import Target
from mpirun_kit.table.job import Table, load_table
from mpirun_kit.table.keys import TABLE_FILE
from mpirun_kit.table.printing import for_cylc, for_rocoto, for_shell, lines_of
from mpirun_kit.units import counted

_FORMS = {
    "check": "plan each combination and write its card, and exit 1 with those that fail",
    "json": "the numbers as JSON",
    "shell": "one job's numbers as assignments for eval",
    "rocoto": "one job's elements for a Rocoto task",
    "cylc": "one job's section for Cylc's [runtime]",
}
_EXPORTS = {"shell": for_shell, "rocoto": for_rocoto, "cylc": for_cylc}


def table(words: list[str]) -> int:
    parser = common.parser_for("table", "Show a table's jobs on every site and choice, check them, or print numbers.")
    parser.add_argument("name", nargs="?", metavar="NAME", help="one job (default: all)")
    common.add_job(parser, "the same as NAME")
    common.add_machine(parser, exclude=False)
    forms = parser.add_mutually_exclusive_group()
    for form, text in _FORMS.items():
        forms.add_argument(f"--{form}", action="store_const", const=form, dest="form", help=text)
    given = parser.parse_args(words)
    if given.name and given.job:
        raise InvalidValue(f"Both {given.name} and --job {given.job} name a job. Give one.")
    given.name = given.name or given.job
    loaded = load_table(given.table)
    target = Target(given.launcher or None, given.site or None)
    if given.form in _EXPORTS and not given.name:
        raise InvalidValue(f"--{given.form} is for one job. Name it: {', '.join(loaded.jobs[:50])}.")
    if given.form == "check" and not (
        loaded.sites or choose_site(target.site and loaded.target(target).site, os.environ)[0].name
    ):
        raise TableError("--check has no site to check for. List them in the table's 'sites', or give --site.")
    if given.form in (None, "check") or not given.name:
        return _all_combinations(loaded, target, given)
    job = loaded.job_for(given.name, loaded.target(target), common.settings_from(given))
    for warning in job.planned.warnings:
        warn(warning)
    print(_EXPORTS[given.form](job) if given.form in _EXPORTS else json.dumps(job.as_dict(), indent=2) + "\n", end="")
    return 0


def _all_combinations(loaded: Table, target: Target, given: argparse.Namespace) -> int:
    count = failed = 0
    numbers = []
    for rules, selection, planner in loaded.combinations(given.name, target, common.settings_from(given)):
        count += 1
        # Each line names its combination, and no width depends on other lines, so that a diff shows only what changed.
        made = " ".join(f"{name}={value}" for name, value in selection.choices.items())
        title = f"{rules.name:<15} {selection.site:<10} {made:<10}"
        try:
            job = loaded.checked(rules, selection, planner)
        except MpirunKitError as error:
            if given.form == "json":
                raise TableError(f"{' '.join(title.split())}: {error}") from None
            failed += 1
            print(f"{title} FAILS:", "\n    ".join(str(error).splitlines()))
            continue
        for warning in job.planned.warnings:
            warn(f"{rules.name} on {selection.site}: {warning}")
        if given.form == "json":
            numbers.append(job.as_dict())
        elif given.form is None:
            print(*(f"{title} {line}" for line in lines_of(job)), sep="\n")
    if given.form == "json":
        print(json.dumps(numbers, indent=2))
    elif given.form == "check":
        total = counted(count, "combination")
        print(f"FAILED: {failed:,} of {total}." if failed else f"OK: {total} of job, site and choices.")
    return int(failed > 0)


def schema(words: list[str]) -> int:
    forms = {"table": TABLE_FILE, "site": SITE_FILE}
    parser = common.parser_for("schema", "Print the JSON Schema of a job table or of a site file, for an editor.")
    parser.add_argument("kind", choices=forms)
    print(json.dumps(json_schema(forms[parser.parse_args(words).kind]), indent=1))
    return 0
