"""``farm``, ``status``, ``report`` and ``forget``."""

import argparse
import contextlib
import json
import sys
import threading

from mpirun_kit.cli import common
from mpirun_kit.units import brief, counted

_FOR_RUN_FILES = """slots state keep_done dry_run retries timeout grace fail_fast threads cpus gpus memory modules
    prefix label logs exclude"""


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
    common.add_needs(parser.add_argument, "each line")
    parser.add_argument("--label", action="store_true", help="mark each line of output with its command's number")
    parser.add_argument("--logs", metavar="NAME", help="send each line's output to a file, such as 'logs/{line}.log'")
    common.add_machine(parser)
    common.add_job(parser)
    common.add_watch(parser)
    given = parser.parse_intermixed_args(words)
    job, target = common.job_from(given, Target(given.launcher, given.site))
    options = {name: getattr(given, name) for name in _FOR_RUN_FILES.split()}
    options["env"] = common.variables_from(given.env)
    if job is not None:
        from mpirun_kit.cli.launch_commands import ranks_from

        options |= job.for_farm(ranks_from(given, ["line"]), vars(given))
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
    _say_last(f"{summary}{advice}", patient=not summary.stopped)
    return summary.returncode


def _say_last(text: str, patient: bool) -> None:
    """Write to standard error. Unless ``patient``, a reader who has paused is waited for only a moment."""
    from mpirun_kit.farm.report.console import write

    def say() -> None:
        with contextlib.suppress(OSError):
            write(2, f"{text}\n".encode(sys.stderr.encoding or "utf-8", "backslashreplace"))

    thread = threading.Thread(target=say, daemon=True)
    thread.start()
    thread.join(None if patient else 2)


def _folder_parser(command: str, description: str, any_run: bool = True) -> argparse.ArgumentParser:
    parser = common.parser_for(command, description)
    parser.add_argument("state", metavar="DIR", help="the farm's state folder")
    if any_run:
        parser.add_argument("--run", type=int, metavar="N", help="an earlier run, counted from 1 (default: the last)")
    return parser


def status(words: list[str]) -> int:
    from mpirun_kit.farm.report import history
    from mpirun_kit.farm.report import status as views
    from mpirun_kit.farm.report.status import write_csv

    parser = _folder_parser("status", "Show what a farm has done, during its run or after it.")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the counts and failures as JSON")
    form.add_argument("--csv", nargs="?", const="-", metavar="FILE", help="write one row for each task")
    form.add_argument("--output", metavar="LINE", help="print the output of a line (N or FILE:N) or of a named task")
    form.add_argument("--files", metavar="TASK", help="list the files that a line or a named task read and made")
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

    parser = _folder_parser("report", "Draw a farm's run, finished or not, as one HTML file that needs no network.")
    parser.add_argument("-o", "--output", required=True, metavar="FILE.html", help="the file to write")
    given = parser.parse_args(words)
    run = history.replay(given.state, given.run)
    text = page(run)
    with open(outside(run, given.output), "w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)
    return 0


def forget(words: list[str]) -> int:
    from mpirun_kit.farm.report.stored_results import forget as forget_tasks

    parser = _folder_parser(
        "forget", "Make the next run repeat these tasks, and all that came after them.", any_run=False
    )
    parser.add_argument(
        "names", nargs="+", metavar="NAME", help="a line (N or FILE:N), a task's name, or a function or program"
    )
    given = parser.parse_args(words)
    names = forget_tasks(given.state, given.names)
    print(f"The next run repeats {counted(len(names), 'task')}: {brief(', '.join(names[:100]))}")
    return 0
