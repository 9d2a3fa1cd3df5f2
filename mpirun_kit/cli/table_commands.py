"""The commands ``table`` and ``schema``."""

import argparse
import json
import os

from mpirun_kit.cli import common
from mpirun_kit.cluster.schema import json_schema
from mpirun_kit.cluster.site import SITE_FILE
from mpirun_kit.cluster.site_files import choose_site
from mpirun_kit.errors import InvalidValue, TableError, warn
from mpirun_kit.expr.commands import Target
from mpirun_kit.table.keys import TABLE_FILE
from mpirun_kit.table.printing import for_cylc, for_rocoto, for_shell, lines_of, survey
from mpirun_kit.table.table import Table, load_table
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
    parser.add_argument("--job", metavar="NAME", help="the same as NAME")
    common.add_table(parser)
    common.add_machine(parser)
    forms = parser.add_mutually_exclusive_group()
    for form, text in _FORMS.items():
        forms.add_argument(f"--{form}", action="store_const", const=form, dest="form", help=text)
    given = parser.parse_args(words)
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
    for each in survey(loaded, loaded.combinations(given.name, target, common.settings_from(given))):
        count += 1
        failed += each.job is None
        for warning in each.job.planned.warnings if each.job else ():
            warn(f"{each.name} on {each.selection.site}: {warning}")
        if given.form == "json":
            if each.job is None:
                raise TableError(f"{' '.join(each.title.split())}: {each.problem}")
            numbers.append(each.job.as_dict())
        elif given.form is None or each.job is None:
            print(*lines_of(each), sep="\n")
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
