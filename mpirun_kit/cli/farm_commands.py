"""``farm``, ``status``, ``report`` and ``forget``."""

import json
import os
import sys

from mpirun_kit.cli import common
from mpirun_kit.cli.common import say_last
from mpirun_kit.units import brief, counted


def farm(words: list[str]) -> int:
    from mpirun_kit.expr.commands import Target
    from mpirun_kit.farm.cmdfile.runner import run_files
    from mpirun_kit.farm.tasks.requests import is_dry

    parser = common.parser_for(
        "farm",
        "Run each line of the files as a shell command. Exit 0 if all succeeded, 1 if any failed, 2 on bad input, "
        "and 75 if it was stopped with work left.",
    )
    parser.add_argument("files", nargs="+", metavar="FILE", help="a command file, or - for standard input")
    parser.add_argument("-j", "--slots", type=int, help="CPUs to use over all nodes (default: all)")
    parser.add_argument("--state", metavar="DIR", help="record the run there, and resume from it")
    parser.add_argument("--keep-done", action="store_true", help="reuse finished lines, whatever has changed since")
    parser.add_argument("--dry-run", action="store_true", help="list the lines that would run and why, and run none")
    parser.add_argument("--retries", type=int, default=0, metavar="N", help="run a failed line again, up to N times")
    parser.add_argument("--timeout", metavar="T", help="stop a line after T: seconds, 10m, 2h or HH:MM:SS")
    parser.add_argument("--grace", metavar="T", help="tell the lines to stop T before the job ends (default: 30 s)")
    parser.add_argument("--fail-fast", action="store_true", help="stop everything at the first failure")
    parser.add_argument("-t", "--threads", type=int, help="OpenMP threads, and as many CPUs, for each line")
    parser.add_argument("--cpus", type=int, metavar="C", help="CPUs for each line (default: its threads)")
    parser.add_argument("--gpus", type=int, metavar="G", help="GPUs for each line")
    parser.add_argument("--memory", metavar="SIZE", help="memory to reserve for each line, such as 4G")
    parser.add_argument("--label", action="store_true", help="mark each line of output with its command's number")
    parser.add_argument("--logs", metavar="NAME", help="send each line's output to a file, such as 'logs/{line}.log'")
    common.add_surroundings(parser.add_argument, "each line")
    common.add_machine(parser)
    common.add_exclude(parser)
    common.add_job(parser)
    common.add_watch(parser)
    given = parser.parse_intermixed_args(words)
    job, target = common.job_from(given, Target(given.launcher, given.site))
    names = "slots state retries timeout grace fail_fast threads cpus gpus memory label logs keep_done dry_run prefix"
    options = {name: getattr(given, name) for name in names.split()}
    options |= {"env": common.variables_from(given.env), "modules": given.module, "exclude": given.exclude}
    if job is not None:
        from mpirun_kit.cluster.machine import Machine

        options |= job.for_farm(options, lambda: len(Machine.find(target, os.environ).job.hosts))
        if job.resolved.policy.get("screen") and not is_dry(given.dry_run):
            from mpirun_kit.launch.bad_nodes.screen import screen_and_tell

            screen_and_tell(target, given.exclude)
    options = {name: value for name, value in options.items() if value is not None}
    summary = run_files(
        *given.files, launcher=target.launcher, site=target.site, watch=common.watch_from(given), **options
    )
    if is_dry(given.dry_run):
        total = f"{counted(summary.pending, 'line')} would run, and {summary.reused:,} would be reused."
        print(*summary.would_run, total, sep="\n")
        return summary.returncode
    advice = "\nRun the same command again to resume." if summary.pending and given.state else ""
    say_last(f"{summary}{advice}", patient=not summary.stopped)
    return summary.returncode


def status(words: list[str]) -> int:
    from mpirun_kit.farm.report import history
    from mpirun_kit.farm.report import status as views
    from mpirun_kit.farm.report.csv_table import write_csv

    parser = common.parser_for("status", "Show what a farm has done, during its run or after it.")
    parser.add_argument("state", metavar="DIR", help="the farm's state folder")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the counts and failures as JSON")
    form.add_argument("--csv", nargs="?", const="-", metavar="FILE", help="write one row for each task")
    form.add_argument("--output", metavar="LINE", help="print the output of a line (N or FILE:N) or of a named task")
    form.add_argument("--files", metavar="TASK", help="list the files that a line or a named task read and made")
    parser.add_argument("--run", type=int, metavar="N", help="an earlier run, counted from 1 (default: the last)")
    given = parser.parse_args(words)
    run = history.replay(given.state, given.run)
    if given.files is not None:
        print("\n".join(views.files_of(run, given.files)) or "No file of yours is recorded for it.")
    elif given.output is not None:
        sys.stdout.buffer.writelines(views.stored_output(run, given.output))
    elif given.csv == "-":
        write_csv(run, sys.stdout)
    elif given.csv is not None:
        with open(views.outside(run, given.csv), "w", encoding="utf-8-sig", newline="") as file:  # Excel needs the BOM
            write_csv(run, file)
    else:
        print(json.dumps(views.summarise(run), indent=2) if given.json else views.describe(run))
    return 0


def report(words: list[str]) -> int:
    from mpirun_kit.farm.report import history
    from mpirun_kit.farm.report.page import page
    from mpirun_kit.farm.report.status import outside

    parser = common.parser_for("report", "Draw a farm's run, finished or not, as one HTML file that needs no network.")
    parser.add_argument("state", metavar="DIR", help="the farm's state folder")
    parser.add_argument("-o", "--output", required=True, metavar="FILE.html", help="the file to write")
    parser.add_argument("--run", type=int, metavar="N", help="an earlier run, counted from 1 (default: the last)")
    given = parser.parse_args(words)
    run = history.replay(given.state, given.run)
    text = page(run)
    with open(outside(run, given.output), "w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)
    return 0


def forget(words: list[str]) -> int:
    from mpirun_kit.farm.report.forget import forget as forget_tasks

    parser = common.parser_for("forget", "Make the next run repeat these tasks, and all that came after them.")
    parser.add_argument("state", metavar="DIR", help="the farm's state folder")
    parser.add_argument(
        "names", nargs="+", metavar="NAME", help="a line (N or FILE:N), a task's name, or a function or program"
    )
    given = parser.parse_args(words)
    names = forget_tasks(given.state, given.names)
    print(f"The next run repeats {counted(len(names), 'task')}: {brief(', '.join(names[:100]))}")
    return 0
