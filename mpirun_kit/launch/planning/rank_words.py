"""Gets a rank's arguments, variables and directory past any launcher intact.

Launchers split at ``:``, rewrite their own options wherever they stand, cut long lines and leak variables between
groups. So variables go in an ``env`` prefix, and whatever that cannot carry goes in a generated script.
"""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Callable
from typing import Any

from mpirun_kit.errors import Unsupported
from mpirun_kit.expr.shell import change_directory, with_env
from mpirun_kit.expr.words import THREADS
from mpirun_kit.launch.launcher import Request
from mpirun_kit.launch.layout import Group
from mpirun_kit.process import rank_start, tree

_MAX_WORDS, _MAX_BYTES = 60, 4000
# Open MPI scans the whole line for these, the program's arguments included.
_TAKEN = re.compile(
    r":|--|--?(\w*mca|am|tune|app|prefix|no-?prefix|(bind|map|rank)-?(to|by)|runtime-options|rtos"
    r"|allow-run-as-root|personality|schizo)(=.*)?"
)


def _fragile(argv: list[str]) -> bool:
    too_long = len(argv) > _MAX_WORDS or sum(map(len, argv)) > _MAX_BYTES
    return too_long or any(not word or not word.isprintable() or _TAKEN.fullmatch(word) for word in argv)


def words(request: Request, group: Group, generate: Callable[[str, str], str], pin: bool, gpus: bool) -> list[str]:
    layout = request.layout
    threads = {THREADS: str(group.threads)} if layout.common("threads") is None else {}
    command = [*request.prefixes.get(group.first, ()), *group.argv]
    argv = with_env(command, {**threads, **dict(group.environ)}.items(), force=command[0].startswith("-"))
    steps = [change_directory(group.cwd) + " || exit 126"] if group.cwd else []
    stack = request.site.stack_bytes
    if stack is not None and not request.launcher.forwards_limits and layout.allocation.scheduler != "local":
        steps.append(f"ulimit -S -s {'unlimited' if stack < 0 else stack // 1024} || exit 126")
    gpus = gpus and group.gpus > 0
    if pin or gpus or request.watch_token:
        argv = [sys.executable, "-I", "-S", rank_start.__file__, *_settings(request, group, pin, gpus), "--", *argv]
    elif not steps and not _fragile(argv):
        return argv
    script = "\n".join([*steps, "exec " + shlex.join(argv), ""])
    return ["/bin/sh", generate(f"rank{group.first}.sh", script)]


def _settings(request: Request, group: Group, pin: bool, gpus: bool) -> list[str]:
    if not request.launcher.rank_variable:
        raise Unsupported(
            f"The launcher {request.launcher.name} cannot {'give ranks GPUs' if gpus else 'pin or watch ranks'}: its "
            "plugin names no rank_variable. Use another launcher, or set that."
        )
    layout = request.layout
    order = {node: position for position, node in enumerate(layout.load)} if request.watch_token else {}
    blocks: list[tuple[Any, ...]] = []
    rank = group.first
    for span in group.spans:
        host = layout.allocation.hosts[span.node]
        if host.pool:
            size, cpus, devices = host.pool
            pools: tuple[Any, ...] = size, size, _listed(cpus[span.cpu :]), _listed(devices[span.gpu :])
        else:
            pools = host.cpus, layout.load[span.node][1], span.cpu, span.gpu
        shape = span.ranks, int(span.cpu == 0), *pools
        if not blocks or blocks[-1][2:] != shape:
            blocks.append((rank, order.get(span.node, 0), *shape))
        rank += span.ranks
    settings = [f"rank={request.launcher.rank_variable}", "blocks=" + "/".join(",".join(map(str, b)) for b in blocks)]
    settings += [f"cpus={group.cpus}"] * pin + [
        f"gpus={group.gpus}",
        f"gpu_variable={request.site.gpu_variable}",
    ] * gpus
    if request.watch_token:
        reporter = tree.python_call("process.reporter")[-1]
        settings += [f"watch={request.watch_token}", f"folder={request.folder}", f"reporter={reporter}"]
    return settings


def _listed(slots: tuple[int, ...]) -> str:
    return "".join(f"{slot}+" for slot in slots)
