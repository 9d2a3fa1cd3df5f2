"""The command line that a launcher builds: words with their reasons, variables and generated files.

These stand in front of a rank's program, in the order in which they run:

wrapper   process/rank_wrapper.pl, which stays and reports how the rank ended
script    a generated one, for a directory, for variables, and for words that a launcher would mangle
starter   process/rank_start.py, for what the launcher cannot do: pinning, GPUs and input

Launchers split at ``:``, rewrite their own options wherever they stand, cut long lines and leak variables between
groups. So what is not plain goes in the script.
"""

import itertools
import os
import shlex
import sys
from collections.abc import Callable, Sequence

from mpirun_kit.cluster.facts import MpiLibrary
from mpirun_kit.cluster.plugin_api.launcher import Details, Kind, Part, Request, WrapperSettings
from mpirun_kit.cluster.plugin_api.scheduler import Route
from mpirun_kit.cluster.site import (
    LauncherSettings,
    count_option,
    option_name,
    option_names,
    option_words,
    split_options,
)
from mpirun_kit.errors import SiteError, Unsupported, term
from mpirun_kit.expr.arguments import THREADS, carried, carriers_for, change_directory, exports, with_env
from mpirun_kit.observer import library
from mpirun_kit.placement.layout import Group, Layout, Span
from mpirun_kit.plugins import known_texts
from mpirun_kit.process import rank_start
from mpirun_kit.process.topology import OPENMP_BINDING

BADLANG = "PERL_BADLANG"
STDIN = "MPIRUN_KIT_STDIN"
_MAX_WORDS, _MAX_BYTES = 60, 4000
_GETRUSAGE = {"x86_64": 98, "aarch64": 165, "ppc64le": 77}  # the system call's number, which Perl does not know


class Line(Details):
    """Collects what follows the launcher's own name."""

    def __init__(self, request: Request) -> None:
        super().__init__(request.site, layout=request.layout, folder=request.folder)
        self.binding = request.binding
        self.clear = request.stage.clear
        self.nodes_asked = request.nodes
        self.of_scheduler = bool(request.launcher.scheduler)
        self.request = request
        settings = request.site.launchers.get(request.launcher.name, LauncherSettings())
        groups = request.layout.groups
        self._from_site = _for_launcher(request, settings.add)
        self._from_site += option_words(settings.add_with_gpus if any(group.gpus for group in groups) else ())
        self._from_user = _for_launcher(request, request.added)
        self._removed = option_names(option_words(settings.remove))
        self.added = tuple(map(shlex.quote, self._from_user))
        self.given_words = [*self._from_site, *self._from_user, *(word for group in groups for word in group.options)]
        self.wrapper = WrapperSettings(request.wrapped, patience=5)
        self.observed = not request.why_unobserved
        self.signals_children = request.launcher.reaches_children(request.facts)
        if tool := _joins_by_parent(request):
            self.omit_wrapper(tool)
        self.rank_steps: list[str] = []  # shell commands for each rank to run first
        self._segments = [0]
        self._done: set[int] = set()

    def option(self, *words: object, why: str, kind: Kind = "default") -> None:
        """Add an option. A site may remove a default one, and replace any but a fixed one."""
        self.parts.append(Part(tuple(map(str, words)), why, kind))

    def setenv(self, name: str, value: object, why: str) -> None:
        """Set a variable for the launcher, or with None remove it."""
        self.env[name] = None if value is None else str(value), why

    def file(self, name: str, text: str) -> str:
        """Generate a file where all nodes see it, and return its path. One that starts with #! is executable."""
        self.files[path := os.path.join(self.request.folder, name)] = text
        return path

    def host_names(self) -> list[tuple[str, int]]:
        """Each host's name and number of ranks, for a line that must name them."""
        self.names_hosts = True
        return [(host.name, ranks) for host, ranks in self.request.layout.hosts]

    def hosts_with_room(self) -> list[tuple[str, int]]:
        """``host_names`` with the job's spare CPUs at its end, if a program may spawn. Ranks must fill it in order."""
        hosts, layout = self.host_names(), self.request.layout
        if self.request.overlap or not self.request.may_spawn():
            return hosts
        last, (name, ranks) = max(layout.load), hosts.pop()
        spare = max(0, layout.allocation.hosts[last].core_count - layout.load[last][1])
        idle = [(host.name, host.core_count) for host in layout.allocation.hosts[last + 1 :]]
        return [*hosts, (name, ranks + spare), *idle]

    def site_removes(self, option: str) -> bool:
        """Whether the site leaves this option out."""
        return option_name(option) in self._removed

    def given(self, *options: str) -> bool:
        """Whether the site, the command line or a group gives one of these options."""
        return not option_names(self.given_words).isdisjoint(map(option_name, options))

    def value_of(self, option: str) -> str:
        """The value that the last of those gives an option, or nothing."""
        named = [each for each in split_options(self.given_words) if option_name(each[0]) == option_name(option)]
        return (named[-1][0].partition("=")[2] or " ".join(named[-1][1:])) if named else ""

    def route(self, with_this_host: bool) -> Route:
        """Ask the job's scheduler how the launcher's daemons reach their nodes, and set the variables that it names.

        ``with_this_host`` says whether the launcher starts a daemon that way on its own host too.
        """
        request = self.request
        here = None if with_this_host else request.layout.allocation.this_host()
        hosts = [host for host, _ in request.layout.hosts if host is not here]
        route = request.scheduler.route(request.facts, hosts, request.overlap)
        self.env.update(route.environ)
        return route

    def tune_wrapper(self, *, patience: float | None, linger: int = 0, least: float = 0) -> None:
        """Say what this launcher needs of the wrapper in front of each rank. Call it before ``program``.

        If the launcher is still running ``patience`` seconds after a failure, the kit ends it. After a failure the
        wrapper waits ``linger`` seconds. After a success it exits no sooner than ``least`` seconds from its start.
        """
        self.wrapper = self.wrapper._replace(patience=patience, linger=linger, least=least)

    def omit_wrapper(self, *options: str) -> None:
        """Start the programs themselves. ``options`` are the user's, if it is they that call for that.

        The ranks then go without the observer too.
        """
        self.observed = self.observed and not options
        if self.wrapper.wanted and options:
            self.warnings.append(
                f"With {' or '.join(options)} the ranks run without the kit's wrapper, "
                "as under MPIRUN_KIT_WRAPPER=off, so only the launcher tells whether they succeeded."
            )
        self.wrapper = WrapperSettings(False, self.wrapper.patience)

    def refuse_mpi(self, is_unsuited: Callable[[MpiLibrary], bool], cure: str) -> None:
        """Keep the line from being run if a program's MPI would make each rank a world of its own."""
        if self.request.layout.ranks > 1:
            for mpi in self.request.libraries:
                if is_unsuited(mpi) and mpi.is_called:
                    launcher = self.request.launcher.name
                    self.mismatch = f"{mpi}, and the launcher {launcher} cannot join its ranks into one world. {cure}"
                    return

    def likely_mpi(self) -> MpiLibrary | None:
        return self.request.likely_mpi()

    def separator(self, repeat_site_options: bool = False) -> None:
        """Start the next program's part of the line."""
        self.parts.append(Part((":",), "the next program"))
        if repeat_site_options:
            self._segments.append(len(self.parts))

    def local_options(self, group: Group) -> None:
        """Add a group's own options, in place of default ones of the same name in this part of the line."""
        start = max((index + 1 for index, part in enumerate(self.parts) if part.words == (":",)), default=0)
        for option in split_options(group.options):
            name = option_name(option[0])
            if count_option(option) or any(p.name == name and p.kind == "fixed" for p in self.parts[start:]):
                raise Unsupported(
                    f"The local option {' '.join(option)} of {group.argv[0]} contradicts the layout, which comes "
                    f"from the launch. Remove it, and use {term('counts')}."
                )
            self.parts[start:] = [part for part in self.parts[start:] if part.name != name]
        self.parts += [Part(option, "a local option", "local") for option in split_options(group.options)]

    def words(self, group: Group, *, pin: bool = False, gpus: bool = True) -> list[str]:
        """Words that start one rank of ``group`` and that any launcher passes on intact.

        With ``pin`` the rank binds itself. Give ``gpus=False`` if the launcher hands out the GPUs.
        """
        self._done.add(group.first)
        self.pins_ranks = self.pins_ranks or pin
        return [*_wrapper_words(self, group), *_rank_words(self, group, pin, gpus)]

    def by_rank(self, words: Sequence[Sequence[str]]) -> list[str]:
        """One command that picks each rank's program, given the ``words`` of each group."""
        variable = self.request.launcher.rank_variable
        script = "".join(
            f'[ "${variable}" -ge {group.first + group.ranks} ] || {_become(self.request, argv)}\n'
            for group, argv in zip(self.request.layout.groups, words, strict=True)
        )
        return [*_shell(), self.file("programs.sh", script)]

    def command(self, words: Sequence[str], why: str = "the programs") -> None:
        """Add words that ``words`` or ``by_rank`` returned."""
        self.parts.append(Part(tuple(words), why, "program"))

    def program(self, group: Group, *, pin: bool = False, gpus: bool = True) -> None:
        """Add a group's local options and its ``words``."""
        self.local_options(group)
        why = f"ranks {group.first}-{group.first + group.ranks - 1}" if group.ranks > 1 else f"rank {group.first}"
        if self.request.layout.common_threads is None:
            why += f"; {THREADS}: {group.why_threads}"
        self.command(self.words(group, pin=pin, gpus=gpus), why + ("; pins itself" if pin else ""))

    def finish(self) -> None:
        """Apply the site's options, and make sure that no group was left out."""
        name, site = self.request.launcher.name, self.request.site
        words = {word for part in self.parts for word in part.words}
        for group in self.request.layout.groups:
            if group.first not in self._done:
                raise Unsupported(f"The launcher {name} left out {group}. Its render() must call line.program().")
            if not words.issuperset(group.options):
                raise Unsupported(f"The launcher {name} does not pass on the local options of {group}. Leave them out.")
        for part in self.parts:
            if part.name in self._removed and part.kind not in ("default", "local"):
                raise SiteError(
                    f"{site.file}: launchers.{name}.remove: {part.words[0]} cannot be removed: it gives {part.why}."
                )
        if self.request.distribution or self.given(*self.request.launcher.placing_options):
            self.movable = False
        is_in_blocks = (self.request.distribution or "block").startswith("block")
        self.in_order = is_in_blocks and not self.given(*self.request.launcher.host_options)
        fresh: list[Part] = []
        from_user = split_options(self._from_user)
        overruled = {option_name(option[0]) for option in from_user if "=" in option[0]}
        for option in split_options(self._from_site):
            if option_name(option[0]) not in overruled:
                fresh += self._replace(option, f"added by the site {site.name}", "The site's", self.notes)
        for option in from_user:
            fresh += self._replace(option, "--add", "The added", self.warnings)
        for start in reversed(self._segments):
            self.parts[start:start] = fresh
        self.parts = [p for p in self.parts if p.kind != "default" or p.name not in self._removed]

    def _replace(self, option: tuple[str, ...], why: str, whose: str, remarks: list[str]) -> Sequence[Part]:
        """Put an added option in place of ours of that name. Return it if there was none."""
        same = [index for index, part in enumerate(self.parts) if part.name == option_name(option[0])]
        for index in same:
            if (part := self.parts[index]).kind not in ("fixed", "local"):
                self.parts[index] = Part(option, why)
            else:
                remarks.append(f"{whose} {' '.join(option)} gives way to {' '.join(part.words)}: {part.why}.")
        return () if same else (Part(option, why),)


STARTER = (sys.executable, "-I", "-S", rank_start.__file__)
WRAPPER = os.path.join(os.path.dirname(rank_start.__file__), "rank_wrapper.pl")


def _for_launcher(request: Request, entries: tuple[str, ...]) -> list[str]:
    """The words of added options, without those that exclude hosts, which the layout has honoured."""
    options = split_options(option_words(entries))
    return [word for option in options if request.launcher.excluded_by(option) is None for word in option]


def _fragile(argv: list[str]) -> bool:
    too_long = len(argv) > _MAX_WORDS or sum(map(len, argv)) > _MAX_BYTES
    return too_long or any(
        not word or not word.isprintable() or known_texts.TAKEN_WORDS.fullmatch(word) for word in argv
    )


def _joins_by_parent(request: Request) -> str:
    """The user's word for a container that takes a node's ranks to be the children of one process, if there is one."""
    for group in request.layout.groups:
        if found := known_texts.joins_by_parent(request.words_of(group, _MAX_WORDS), request.variables(group)):
            return found
    return ""


def _wrapper_words(line: Line, group: Group) -> list[str]:
    request, wanted = line.request, line.wrapper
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


def _shell() -> list[str]:
    """The shell of a script. dash would drop exported functions. With -p, bash reads no start-up file."""
    return ["/bin/bash", "-p"] if os.access("/bin/bash", os.X_OK) else ["/bin/sh"]


def _become(request: Request, argv: Sequence[str]) -> str:
    """The last command of a script. bash would pass its own options on, in place of those that were exported."""
    variables = request.variables()
    options = [(name, variables[name]) for name in ("SHELLOPTS", "BASHOPTS") if name in variables]
    return "exec " + shlex.join(with_env(argv, options))


def _rank_words(line: Line, group: Group, pin: bool, gpus: bool) -> list[str]:
    request, layout = line.request, line.request.layout
    threads = {THREADS: str(group.threads)} if layout.common_threads is None and group.sets_threads else {}
    command = request.words_of(group)
    carriers = carriers_for(group.environ)
    argv = with_env(command, {**threads, **dict(group.environ)}.items(), command[0].startswith("-"), carriers)
    steps = [*line.rank_steps, exports(carried(carriers))] if carriers else list(line.rank_steps)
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
    script = "\n".join([*steps, _become(request, argv), ""])
    return [*_shell(), line.file(f"rank{group.first}.sh", script)]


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
    return settings and {"rank": request.launcher.rank_variable, "blocks": _blocks(request.layout, group), **settings}


def _blocks(layout: Layout, group: Group) -> str:
    """The text of the group's ``rank_start.Block``s. Thousands of nodes in a row may be alike, and share one."""

    def likeness(span: Span) -> object:
        host = layout.allocation.hosts[span.node]
        return span.ranks, span.cpu, host.core_count, host.pool, layout.shapes[span.node]

    blocks, rank = [], group.first
    for _, (first, *others) in itertools.groupby(group.spans, likeness):
        blocks.append(f"{rank},{_block(layout, first)}")
        rank += first.ranks * (1 + len(others))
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
