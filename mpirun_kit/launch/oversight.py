"""Which of a launch's ranks the observer can be loaded into, and which ranks nothing will see leave MPI early."""

from collections.abc import Iterator

from mpirun_kit.cluster.libraries import has_mpi_inside, locate
from mpirun_kit.cluster.plugin_api.launcher import MOST_PROGRAMS, Details, Request
from mpirun_kit.observer import library
from mpirun_kit.placement.layout import Group, Layout
from mpirun_kit.plugins import known_texts

UNSEEN = "whether a rank of"  # begins each note of ``unseen``


def why_unobserved(request: Request) -> str:
    """Why the ranks cannot load the observer. Nothing, if they can."""
    if why := library.why_absent(request.facts.environ, request.site.observe):
        return why
    if all(group.trusts_exit for group in request.layout.groups):
        return "their exit is trusted"
    for group in request.layout.programs[:MOST_PROGRAMS]:
        first = (group.prefix or group.argv)[0]
        path = locate(first, group.cwd or request.stage.cwd, request.variables(group))
        if path is not None and library.would_harm(path):
            return f"{first} cannot load it"
    return ""


def observe_unwrapped(line: Details, request: Request) -> None:
    """Have the launcher pass the observer on with its variables, where there is no wrapper to load it."""
    variable = request.launcher.rank_variable
    line.observed = line.observed and (line.wrapper.wanted or bool(variable))
    if line.observed and not line.wrapper.wanted:
        line.observer_env = {
            "LD_PRELOAD": library.preloaded(request.variables()),
            library.RANK: f"{0:010} 0 {int(request.layout.ranks > 1)} {variable} {request.folder}",
        }
        if variable in request.facts.environ:
            line.env[variable] = None, "the observer would take the launcher for a rank"


def clearing_option(layout: Layout) -> str:
    """The option by which some rank's container is kept from the launcher's variables."""
    found = (known_texts.clears_variables([*group.prefix, *group.argv[:64]]) for group in layout.programs)
    return next(filter(None, found), "")


def unseen(line: Details, request: Request) -> Iterator[str]:
    """A note for each program that could leave MPI early with status 0, and pass for a success."""
    mpi = request.likely_mpi()
    if line.wrapper.wanted and line.wrapper.follows_mpi and (mpi is None or mpi.protocol):
        return
    for group in request.layout.programs[:MOST_PROGRAMS]:
        if not group.trusts_exit and (why := _why_hidden(group, line, request)):
            yield (
                f"Nothing can see {UNSEEN} {group.argv[0]} leaves MPI early, as at a STOP: no wrapper can follow "
                f"its MPI here, and the observer is not loaded, since {why}."
            )


def _why_hidden(group: Group, line: Details, request: Request) -> str:
    if not line.observed:
        return request.why_unobserved or "the launcher's options keep it out"
    if any(word.rpartition("/")[2] in known_texts.CONTAINERS for word in request.words_of(group, 64)):
        return "it stays out of containers"
    path = locate(group.argv[0], group.cwd or request.stage.cwd, request.variables(group))
    is_linked_in = any(each.program == group.argv[0] and not each.files for each in request.libraries)
    if path is not None and (library.loader_of(path) == "" or (is_linked_in and has_mpi_inside(path))):
        return "the program, or its MPI, is linked statically"
    return ""
