"""Which of a launch's ranks the observer can be loaded into, and which ranks nothing will see leave MPI early."""

from collections.abc import Iterator

from mpirun_kit.cluster.libraries import has_mpi_inside, locate
from mpirun_kit.cluster.machine import Machine
from mpirun_kit.cluster.plugin_api.launcher import Details, Request
from mpirun_kit.expr.commands import Stage
from mpirun_kit.observer import library
from mpirun_kit.placement.layout import Group, Layout
from mpirun_kit.plugins import known_texts

UNSEEN = "whether a rank of"  # begins each note of ``unseen``
_MOST_PROGRAMS = 32  # of one launch, whose files are looked at


def rank_environ(group: Group, stage: Stage, machine: Machine) -> dict[str, str]:
    """The variables by which a rank's program and its libraries are found."""
    from_site = machine.site.variables(machine.environ, pinned=False)
    return {**machine.environ, **from_site, **dict(stage.environ), **dict(group.environ)}


def programs_of(layout: Layout) -> list[Group]:
    """One group for each program."""
    return list({(g.prefix, g.argv[0], g.cwd, g.environ): g for g in layout.groups}.values())[:_MOST_PROGRAMS]


def why_unobserved(layout: Layout, stage: Stage, machine: Machine) -> str:
    if why := library.why_absent(machine.environ, machine.site.observe):
        return why
    if all(group.trusts_exit for group in layout.groups):
        return "their exit is trusted"
    for group in programs_of(layout):
        first = (group.prefix or group.argv)[0]
        path = locate(first, group.cwd or stage.cwd, rank_environ(group, stage, machine))
        if path is not None and library.would_harm(path):
            return f"{first} cannot load it"
    return ""


def observe_unwrapped(line: Details, request: Request) -> None:
    """With no wrapper to load the observer, the launcher passes it on with its variables."""
    variable = request.launcher.rank_variable
    line.observed = line.observed and (line.wrapper.wanted or bool(variable))
    if line.observed and not line.wrapper.wanted:
        line.observer_env = {
            "LD_PRELOAD": library.preloaded({**request.facts.environ, **request.environ}),
            library.RANK: f"{0:010} 0 {int(request.layout.ranks > 1)} {variable} {request.folder}",
        }
        if variable in request.facts.environ:
            line.env[variable] = None, "the observer would take the launcher for a rank"


def clearing_option(layout: Layout) -> str:
    """By which some rank's container is kept from the launcher's variables."""
    found = (known_texts.clears_variables([*group.prefix, *group.argv[:64]]) for group in programs_of(layout))
    return next(filter(None, found), "")


def warnings(layout: Layout) -> Iterator[str]:
    if layout.ranks > 1 and (option := clearing_option(layout)):
        yield f"With {option} the ranks cannot find their launcher, so each would be an MPI world of its own."


def unseen(line: Details, request: Request) -> Iterator[str]:
    """A note for each program that could leave MPI early with status 0, and pass for a success."""
    mpi = request.likely_mpi()
    if line.wrapper.wanted and line.wrapper.follows_mpi and (mpi is None or mpi.protocol):
        return
    for group in programs_of(request.layout):
        if not group.trusts_exit and (why := _why_hidden(group, line, request)):
            yield (
                f"Nothing can see {UNSEEN} {group.argv[0]} leaves MPI early, as at a STOP: no wrapper can follow "
                f"its MPI here, and the observer is not loaded, since {why}."
            )


def _why_hidden(group: Group, line: Details, request: Request) -> str:
    if not line.observed:
        return request.why_unobserved or "the launcher's options keep it out"
    words = [*request.prefixes.get(group.first, ()), *group.prefix, *group.argv[:64]]
    if any(word.rpartition("/")[2] in known_texts.CONTAINERS for word in words):
        return "it stays out of containers"
    environ = {**request.facts.environ, **request.environ, **dict(group.environ)}
    path = locate(group.argv[0], group.cwd or request.cwd, environ)
    is_linked_in = any(each.program == group.argv[0] and not each.files for each in request.libraries())
    if path is not None and (library.loader_of(path) == "" or (is_linked_in and has_mpi_inside(path))):
        return "the program, or its MPI, is linked statically"
    return ""
