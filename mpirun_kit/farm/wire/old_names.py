"""The paths that the kit's functions and classes had in earlier releases.

Stored pickles name them by those paths, and stored digests were made from them.
When you move or rename one that a task can use or return, change its row in ``_MOVED``, or add one.
The path that it had in 0.2.0 goes in ``SINCE_0_2``.
"""

import importlib
from typing import Any

Path = tuple[str, str]  # a module, and a name in it

# The old module, the new module, and the names that moved. A renamed one is written Old=New.
_MOVED = (
    ("expr.runner", "expr.commands", "Job Redirect Runner Stage Target"),
    ("expr.usage", "expr.discarded", "Usage"),
    ("farm.context", "farm.tasks.context", "Child Current current"),
    ("farm.lines", "farm.cmdfile.runner", "Failure=LineFailure Summary run_files"),
    ("farm.messages", "farm.wire.messages", "Fault RemoteTraceback"),
    ("farm.packing", "farm.functions.pickles", "_cached _cached_property _input main_class"),
    ("farm.state.status", "farm.report.status", "status"),
    ("farm.values", "farm.wire.blobs", "Parts _blob"),
    ("launch.allocation", "placement.allocation", "Allocation Host Pool count_from"),
    ("launch.checking", "launch.check", "Check check"),
    ("launch.execution", "launch.api", "Execution"),
    ("launch.facts", "cluster.facts", "Facts Program output_of"),
    ("launch.hookspecs", "cluster.plugin_api.hookspecs", "Event"),
    ("launch.implementation", "launch.api", "Implementation detect_mpi make_mpi"),
    ("launch.launcher", "cluster.plugin_api.launcher", "Batch BatchRunner Detection Enclosing Launcher Request"),
    ("launch.layout", "placement.layout", "Group Layout Need Room Span"),
    ("launch.line", "cluster.plugin_api.line", "Line"),
    ("launch.machine.hostlist", "placement.allocation", "expand_counts expand_hosts"),
    ("launch.planner", "launch.resolve", "plan"),
    ("launch.planning.details", "farm.upgrade.old_results", "Details=DetailsTuple"),
    ("launch.planning.draft", "cluster.plugin_api.launcher", "Part Witness=WrapperSettings"),
    ("launch.proof.probe", "launch.probe", "Seen=ProbeReport"),
    ("launch.registry", "cluster.plugin_api.registry", "register"),
    ("launch.filesystem", "launch.api", "runsync symlink"),
    ("launch.running", "launch.api", "checkrun run runbg runstr waitprocs"),
    ("launch.scheduler", "cluster.plugin_api.scheduler", "Card NodeUse Route Scheduler child_of"),
    ("launch.signs", "cluster.plugin_api.launcher", "Sign signal_described"),
    ("launch.site", "cluster.site", "GpuNodes LauncherSettings Recognise Site"),
    ("process.usage", "watch.meters", "Sampler"),
    ("process.watch", "watch.watcher", "Snapshot Watch"),
)


# A module of 0.2.0, or one name in it, and where that is now. No digest holds these paths.
SINCE_0_2 = {
    "cluster.libraries": "cluster.facts",
    "cluster.plugin_api.causes": "cluster.plugin_api.launcher",
    "cluster.sizing": "cluster.machine",
    "expr.shell_text": "expr.arguments",
    "expr.shell_text:PrivateCommand": "expr.commands",
    "farm.actors.actor": "farm.actors",
    "farm.context": "farm.tasks.context",
    "farm.functions.script_globals": "farm.functions.script_modules",
    "farm.requests": "farm.tasks.requests",
    "farm.resume.stored_results": "farm.report.stored_results",
    "farm.state.status": "farm.report.status",
    "farm.wire.pickles": "farm.functions.pickles",
    "launch.check.probe": "launch.probe",
    "launch.check.probe:Seen": "launch.probe:ProbeReport",
    "launch.check.run_check": "launch.check",
    "launch.make_mpi": "launch.api",
    "table.arithmetic": "table.keys",
    "table.names": "table.keys",
    "table.offline": "table.job",
    "table.resolve:CardSettings": "launch.cards:Wishes",
    "table.resolve:Program": "table.resolve:ProgramSettings",
    "table.rules": "table.keys",
    "table.rules:Rule": "table.keys:TableRule",
    "table.table": "table.job",
    "terms": "errors",
    "watch.sampler": "watch.meters",
    "watch.settings": "watch.watcher",
    "watch.stack_groups:StackGroup": "watch.stack_tools",
}


def _new_paths() -> dict[Path, Path]:
    paths = {}
    for old_module, new_module, names in _MOVED:
        for entry in names.split():
            old, _, new = entry.partition("=")
            paths[f"mpirun_kit.{old_module}", old] = f"mpirun_kit.{new_module}", new or old
    return paths


NEW_PATHS = _new_paths()


def find(module: str, name: str) -> Any:
    """The object that a stored pickle means."""
    outer, *inner = name.split(".")
    short = module.removeprefix("mpirun_kit.")
    home, _, renamed = SINCE_0_2.get(f"{short}:{outer}", SINCE_0_2.get(short, short)).partition(":")
    module, outer = NEW_PATHS.get((module, outer), (f"mpirun_kit.{home}", renamed or outer))
    found = getattr(importlib.import_module(module), outer)
    for attribute in inner:
        found = getattr(found, attribute)
    return found
