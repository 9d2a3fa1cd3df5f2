"""All that stands in front of a rank's program, in the order in which it runs.

wrapper   process/rank_wrapper.pl, which stays and reports how the rank ended
script    a generated one, for a directory, for variables, and for words that a launcher would mangle
starter   process/rank_start.py, for what the launcher cannot do: pinning, GPUs and input

Launchers split at ``:``, rewrite their own options wherever they stand, cut long lines and leak variables between
groups. So what is not plain goes in the script.
"""

import os
import shlex
import sys
from collections.abc import Callable, Sequence

from mpirun_kit.cluster.plugin_api.launcher import Details, Request
from mpirun_kit.errors import Unsupported
from mpirun_kit.expr.arguments import THREADS
from mpirun_kit.expr.shell_text import carried, carriers_for, change_directory, exports, with_env
from mpirun_kit.observer import library
from mpirun_kit.placement.layout import Group, Layout, Span
from mpirun_kit.plugins import known_texts
from mpirun_kit.process import rank_start
from mpirun_kit.process.topology import OPENMP_BINDING

STARTER = (sys.executable, "-I", "-S", rank_start.__file__)
WRAPPER = os.path.join(os.path.dirname(rank_start.__file__), "rank_wrapper.pl")
BADLANG = "PERL_BADLANG"
STDIN = "MPIRUN_KIT_STDIN"
_MAX_WORDS, _MAX_BYTES = 60, 4000
_GETRUSAGE = {"x86_64": 98, "aarch64": 165, "ppc64le": 77}  # the system call's number, which Perl does not know


def _fragile(argv: list[str]) -> bool:
    too_long = len(argv) > _MAX_WORDS or sum(map(len, argv)) > _MAX_BYTES
    return too_long or any(
        not word or not word.isprintable() or known_texts.TAKEN_WORDS.fullmatch(word) for word in argv
    )


def joins_by_parent(request: Request) -> str:
    """The user's word for a container that takes a node's ranks to be the children of one process, if there is one."""
    for group in request.layout.groups:
        if found := known_texts.joins_by_parent(request.words_of(group, _MAX_WORDS), request.variables(group)):
            return found
    return ""


def wrapper(request: Request, line: Details, group: Group) -> list[str]:
    wanted = line.wrapper
    if not wanted.wanted:
        is_exempt = group.trusts_exit and line.observed and not all(each.trusts_exit for each in request.layout.groups)
        return ["env", "-u", library.RANK] if is_exempt else []
    settings = {
        "rank": request.launcher.rank_variable or "none",
        "accept": "+".join(str(status) for status in sorted(request.accepted) if status > 0),
        "forward": int(not line.signals_children),
        "observe": line.observed and not group.trusts_exit and min(request.layout.ranks, 2),
        "trust": int(group.trusts_exit),
        "quiet": int(BADLANG in request.environ),
        "linger": wanted.linger,
        "least": wanted.least,
        "usage": _GETRUSAGE.get(os.uname().machine, -1) if request.usage else 0,
        "reports": request.folder if request.is_run else "",
    }
    word = ",".join(f"{key}={value}" for key, value in settings.items() if value)
    return [request.facts.perl or "perl", "-t", WRAPPER, word]


def shell() -> list[str]:
    """dash would drop exported functions, such as ``module``. With -p, bash reads no start-up file."""
    return ["/bin/bash", "-p"] if os.access("/bin/bash", os.X_OK) else ["/bin/sh"]


def become(request: Request, argv: Sequence[str]) -> str:
    """The last command of a script. bash would pass its own options on, in place of those that were exported."""
    variables = request.variables()
    options = [(name, variables[name]) for name in ("SHELLOPTS", "BASHOPTS") if name in variables]
    return "exec " + shlex.join(with_env(argv, options))


def words(
    request: Request, group: Group, generate: Callable[[str, str], str], pin: bool, gpus: bool, first: Sequence[str]
) -> list[str]:
    layout = request.layout
    threads = {THREADS: str(group.threads)} if layout.common_threads is None and group.sets_threads else {}
    command = request.words_of(group)
    carriers = carriers_for(group.environ)
    argv = with_env(command, {**threads, **dict(group.environ)}.items(), command[0].startswith("-"), carriers)
    steps = [*first, exports(carried(carriers))] if carriers else list(first)
    if group.cwd:
        steps.append(change_directory(group.cwd) + " || exit 126")
    if request.site.stack and not request.launcher.forwards_limits and not layout.allocation.local:
        steps.append(f"{request.site.stack_command} || exit 126")
    gpus = gpus and (group.gpus > 0 or (pin and any(other.gpus for other in layout.groups)))  # all must agree on cores
    plain = not steps and not _fragile(argv)
    if settings := _settings(request, group, pin, gpus):
        argv = [*STARTER, *(f"{key}={value}" for key, value in settings.items()), "--", *argv]
    if plain and settings.keys() <= {"rank", "blocks", "stdin"}:  # input alone must not call for a generated file
        return argv
    script = "\n".join([*steps, become(request, argv), ""])
    return [*shell(), generate(f"rank{group.first}.sh", script)]


def _settings(request: Request, group: Group, pin: bool, gpus: bool) -> dict[str, object]:
    """What ``rank_start`` is to do. Nothing, if the rank needs none."""
    settings: dict[str, object] = {}
    if pin:
        settings["cpus"] = group.cpus
        if ours := [name for name, value in request.site.env.items() if request.environ.get(name) == value]:
            settings["if_pinned"] = ",".join(name for name in ours if name in OPENMP_BINDING)
    if gpus:
        tiles = request.site.tiles_shown(request.variables())
        settings |= {"gpu_tiles": tiles, "gpu_variable": request.site.gpu_variable}
    if request.hidden_gpus is not None:
        settings |= {"home": os.uname().nodename, "home_gpus": request.hidden_gpus}
        settings["gpu_variable"] = request.site.gpu_variable
    if request.own_stdin and group.first == 0:
        settings["stdin"] = STDIN
    if settings and not request.launcher.rank_variable:
        raise Unsupported(
            f"The launcher {request.launcher.name} cannot {'give ranks GPUs' if gpus else 'pin ranks'}: its "
            "plugin names no rank_variable. Use another launcher, or set that."
        )
    return settings and {"rank": request.launcher.rank_variable, "blocks": _blocks(request, group), **settings}


def _blocks(request: Request, group: Group) -> str:
    """The text of the group's ``rank_start.Block``s."""
    layout = request.layout
    blocks: list[str] = []
    rank, previous = group.first, ""
    described = None  # what ``previous`` was made from: thousands of nodes in a row may be alike
    for span in group.spans:
        host, runs = layout.allocation.hosts[span.node], layout.shapes[span.node]
        if (node := (span.ranks, span.cpu, host.core_count, host.pool, runs)) != described:
            described, text = node, _block(layout, span)
            if text != previous:
                blocks.append(f"{rank},{text}")
            previous = text
        rank += span.ranks
    return "/".join(blocks)


def _block(layout: Layout, span: Span) -> str:
    host, shapes = layout.allocation.hosts[span.node], layout.shapes[span.node]
    gpus = range(sum(count * each for count, _, each in shapes))
    shape = (
        span.ranks,
        _ranks_before(span.cpu, shapes),
        host.pool.slots if host.pool else max(host.core_count, layout.load[span.node][1]),
        "+".join(f"{count}x{cpus}x{gpus}" for count, cpus, gpus in shapes),
        "+".join(map(str, host.pool.cpus if host.pool else ())),
        "+".join(str(host.pool.gpus[index] if host.pool else index) for index in gpus),
    )
    return ",".join(map(str, shape))


def _ranks_before(cpus: int, runs: Sequence[tuple[int, int, int]]) -> int:
    """How many ranks of a node take its first ``cpus`` CPUs."""
    ranks = 0
    for count, size, _ in runs:
        taken = min(count, cpus // size)
        ranks = ranks + taken
        cpus = cpus - taken * size
    return ranks
