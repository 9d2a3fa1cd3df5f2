"""produtil's functions that act: running a command, choosing a launcher, and two for file systems that lag."""

from __future__ import annotations

import atexit
import contextlib
import functools
import locale
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mpirun_kit.cluster.machine import Machine
from mpirun_kit.cluster.plugin_api.launcher import Request
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.cluster.site_files import choose_site
from mpirun_kit.errors import InvalidRunArgument, InvalidValue, MPIDisabled, MpirunKitError, WrongSymlink, term
from mpirun_kit.expr.arguments import shown
from mpirun_kit.expr.build import as_runner, mpi, mpirun
from mpirun_kit.expr.commands import Runner, Target
from mpirun_kit.expr.ranks import MPIRanks
from mpirun_kit.launch import signalling
from mpirun_kit.launch.supervisor import Supervisor, wait_for_all
from mpirun_kit.placement.allocation import host_list
from mpirun_kit.plugins import known_texts
from mpirun_kit.process.tree import GRACE, new_token
from mpirun_kit.units import brief, ending, seconds, whole

if TYPE_CHECKING:
    from logging import Logger

    from mpirun_kit.watch.watcher import Watch

_RUN_KEYWORDS = ("timeout", "grace", "watch", "usage", "exclude", "screen", "relaunch", "prepare", "record")
_LAUNCH_KEYWORDS = ("allranks", "launcher", "site", "label_io", "scheduler_distribution", "mpiimpl")


class Execution:
    """A started command. ``runbg`` returns one."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    @property
    def returncode(self) -> int | None:
        """The status, or None while it runs."""
        return self._supervisor.returncode

    def poll(self) -> int | None:
        """The status, or None while it runs."""
        signalling.stand_by()
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        """Wait for the end and return the status, or None if ``timeout`` seconds pass first.

        Raises ``CommandTimeout`` or ``JobHung`` if the command's own limit or watch stopped it.
        """
        if wait_for_all([self._supervisor], timeout) and (failure := self._supervisor.failure(None)):
            raise failure
        return self.returncode

    def terminate(self) -> None:
        """Stop the command and all that it started, and wait until they are gone."""
        self._supervisor.terminate()
        signalling.stand_by()

    def __enter__(self) -> Execution:
        return self

    def __exit__(self, *exception: object) -> None:
        self.terminate()

    def __repr__(self) -> str:
        state = "running" if self.returncode is None else ending(self.returncode)
        return f"<{brief(shown(self._supervisor.runner))}: {state}>"


def _supervisor(
    accepted: frozenset[int] | None,
    logger: Logger | None,
    runner: Runner,
    timeout: float | None,
    exclude: tuple[str, ...],
    grace: float | str | None = None,
    watch: Watch | None = None,
    usage: bool = False,
    screen: bool = False,
    record: str | os.PathLike[str] | None = None,
) -> Supervisor:
    """Plan one attempt at a command, around the nodes that a screen finds to be bad."""
    if watch is not None:
        from mpirun_kit.watch.watcher import Watch

        if not isinstance(watch, Watch):
            raise InvalidValue(f"watch= takes a Watch, such as Watch('10m'), not {watch!r}.")
    request = Request(exclude=exclude, accepted=accepted or frozenset(), usage=bool(usage))
    path = os.fspath(record or os.environ.get("MPIRUN_KIT_RECORD", "")) if _launches(runner) else ""
    if path:
        from mpirun_kit.launch.bad_nodes import records

        records.require_writable(path := os.path.abspath(path))
    patience = GRACE if grace is None else seconds(grace, "grace")
    supervisor = Supervisor(runner, logger, timeout, watch, request, grace=patience, record=path)
    if screen:
        from mpirun_kit.launch.bad_nodes.screen import screen_for

        if screen_for(supervisor.runs, exclude, logger):
            return _supervisor(accepted, logger, runner, timeout, exclude, grace, watch, usage, record=record)
    return supervisor


def _launches(runner: Runner) -> bool:
    return any(stage.job for stage in runner.stages)


def _checked(caller: str, command: Runner | MPIRanks, options: dict[str, Any]) -> Runner:
    """The command to run. ``options`` is left with the keywords that are not ``mpirun``'s, in their final form."""
    options.pop("sleeptime", None)
    own = [name for name in _RUN_KEYWORDS if caller != "runbg" or name not in ("relaunch", "prepare")]
    if unknown := options.keys() - {*own, *_LAUNCH_KEYWORDS}:
        known = ", ".join(("logger", *own, "ret (checkrun and runstr)", *_LAUNCH_KEYWORDS))
        raise InvalidRunArgument(f"{caller}() has no keyword {min(unknown)}=. It takes {known}.")
    runner = as_runner(command, caller, **{name: options.pop(name) for name in _LAUNCH_KEYWORDS if name in options})
    if not _launches(runner) and (needless := [name for name in ("usage", "screen", "record") if options.get(name)]):
        raise InvalidRunArgument(
            f"{needless[0]}= is for a launch. To have it for one process, make that one: mpi(...)."
        )
    options["timeout"] = None if options.get("timeout") is None else seconds(options["timeout"], "timeout")
    options["exclude"] = host_list(options.get("exclude"), term("exclude"))
    return runner


def _complete(
    caller: str,
    accepted: frozenset[int] | None,
    command: Runner | MPIRanks,
    logger: Logger | None,
    options: dict[str, Any],
) -> tuple[int, bytes]:
    """Run a command to its end. Return its status, and for ``runstr`` its output."""
    runner, capture = _checked(caller, command, options), caller == "runstr"
    relaunch, prepare = options.pop("relaunch", None), options.pop("prepare", None)
    plan_attempt: Callable[..., Supervisor] = functools.partial(_supervisor, accepted, logger, **options)
    if relaunch:
        from mpirun_kit.launch.bad_nodes.relaunch import Relauncher

        attempts = Relauncher(runner, relaunch, prepare, logger, options["exclude"])
        return attempts.complete(plan_attempt, accepted, capture, options["timeout"])
    if relaunch is None and prepare is not None:
        raise InvalidRunArgument(f"{term('prepare')} is run before a relaunch. Say how many with {term('relaunch')}.")
    supervisor = plan_attempt(runner)
    return supervisor.complete(accepted, capture), supervisor.pipeline.output


def _accepted(ret: int | Iterable[int] | None) -> frozenset[int]:
    statuses = [0] if ret is None else list(ret) if isinstance(ret, Iterable) else [ret]
    if not statuses or not all(isinstance(status, int) for status in statuses):
        raise InvalidRunArgument(f"ret= takes a status or a list of them, such as [0, 1], not {ret!r}.")
    return frozenset(statuses)


def run(
    command: Runner | MPIRanks, logger: Logger | None = None, sleeptime: float | None = None, **options: Any
) -> int:
    """Run a command and return its status: the exit code, or minus the number of the signal that killed it.

    ``timeout=`` and ``watch=`` stop it and raise, with ``grace=`` between SIGTERM and SIGKILL. ``usage=True`` ends a
    launch with what it used. ``exclude=``, ``screen=``, ``relaunch=``, ``prepare=`` and ``record=`` are for bad nodes.

    With ``ret=`` it acts like ``checkrun``. The keywords of ``mpirun``
    apply to its launches. ``sleeptime`` has no effect, since nothing polls.
    """
    accepted = None if (ret := options.pop("ret", None)) is None else _accepted(ret)
    return _complete("run", accepted, command, logger, options)[0]


def checkrun(
    command: Runner | MPIRanks, logger: Logger | None = None, *, ret: int | Iterable[int] | None = None, **options: Any
) -> int:
    """Like ``run``, but raise ``ExitStatusException`` unless the status is 0, or is in ``ret`` if that is given."""
    return _complete("checkrun", _accepted(ret), command, logger, options)[0]


def runstr(
    command: Runner | MPIRanks, logger: Logger | None = None, *, ret: int | Iterable[int] | None = None, **options: Any
) -> str:
    """Like ``checkrun``, but return standard output. Bytes that are not valid text come back as U+FFFD."""
    _, output = _complete("runstr", _accepted(ret), command, logger, options)
    return output.decode(locale.getpreferredencoding(False), "replace")


def runbg(command: Runner | MPIRanks, logger: Logger | None = None, **options: Any) -> Execution:
    """Start a command and return a handle with ``poll``, ``wait`` and ``terminate``. It ends when the script does."""
    runner = _checked("runbg", command, options)
    supervisor = _supervisor(None, logger, runner, **options)
    try:
        supervisor.start(capture=False, background=True)
    except BaseException:
        supervisor.abandon()
        raise
    signalling.background.add(supervisor.signaller)
    signalling.stand_by()
    return Execution(supervisor)


def waitprocs(
    procs: Iterable[Execution] | Execution,
    logger: Logger | None = None,
    timeout: float | str | None = None,
    usleep: int | None = None,
) -> bool:
    """Wait for background commands. Return False, and leave them running, if ``timeout`` passes first."""
    executions = list(procs) if isinstance(procs, Iterable) else [procs]
    if not all(isinstance(execution, Execution) for execution in executions):
        raise InvalidRunArgument(f"waitprocs() takes what runbg() returned, not {procs!r}.")
    if logger is not None:
        logger.info("Waiting for %s", executions)
    return wait_for_all([execution._supervisor for execution in executions], timeout)  # noqa: SLF001


@atexit.register
def _stop_background() -> None:
    for command in list(signalling.background):
        command.terminate()


def runsync(logger: Logger | None = None, *, mpiimpl: Target | None = None) -> None:
    """Flush this node's file buffers, unless the site says ``sync: false``."""
    site, _ = choose_site(mpiimpl.site if mpiimpl else None, os.environ)
    if logger is not None:
        logger.info("Syncing" if site.sync else f"Not syncing: the site {site.name} does not want it")
    if site.sync:
        os.sync()


def symlink(source: str | os.PathLike[str], link: str | os.PathLike[str], logger: Logger | None = None) -> None:
    """Make ``link`` point to ``source``, in place of any file there, and read it back.

    If it reads back wrong, try once more from a compute node, and then raise ``WrongSymlink``.
    """
    source = os.fspath(source)
    link = os.fspath(link)
    if os.path.lexists(link) and not os.path.islink(link):
        with contextlib.suppress(FileNotFoundError):
            if os.path.samefile(os.path.join(os.path.dirname(link), source), link):
                raise WrongSymlink(f"A link at {link} to {source} would replace the very file it points to.")
    temporary = os.path.join(os.path.dirname(link), f".link.{new_token()}")
    try:
        os.symlink(source, temporary)
        os.replace(temporary, link)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise OSError(error.errno, f"Cannot make a link to {source}: {error.strerror}", link) from None
    if (found := _read(link)) == source:
        return
    if logger is not None:
        logger.warning("%s reads back as %r, not %r. Trying again from a compute node.", link, found, source)
    retry = "and again after a retry from a compute node"
    try:
        checkrun(mpirun(mpi(["ln", "-sfn", "--", source, os.path.abspath(link)])), logger, timeout=300)
    except MpirunKitError as error:
        retry = f"and a retry from a compute node failed ({error})"
    if (found := _read(link)) != source:
        raise WrongSymlink(
            f"{link} should point to {source!r} but reads back as {found!r}, {retry}. Tell the site's staff."
        )


def _read(link: str) -> str | None:
    try:
        return os.readlink(link)
    except OSError:
        return None


@dataclass(frozen=True, slots=True)
class Implementation(Target):
    """A choice of launcher and counts."""

    forced: bool = False

    def name(self) -> str:
        """The launcher's name, or ``no_mpi``."""
        try:
            return Machine.find(self, os.environ).choose().launcher.name
        except MPIDisabled:
            return "no_mpi"

    def can_run_mpi(self) -> bool:
        """Whether the launcher is here, or was forced."""
        try:
            return not Machine.find(self, os.environ).choose().absent or self.forced
        except MPIDisabled:
            return False


def make_mpi(
    mpi_name: str | None = None,
    force: bool = False,
    silent: bool = False,
    total_tasks: int | None = None,
    nodesize: int | None = None,
    hyperthreads: int | None = None,
    *,
    name: str | None = None,
    logger: Logger | None = None,
) -> Implementation:
    """Choose a launcher by name, or leave it to detection. Unless ``force`` is set, a named one must be installed.

    The counts stand in for TOTAL_TASKS, PRODUTIL_RUN_NODESIZE and PRODUTIL_RUN_HYPERTHREADS.
    """
    wanted = mpi_name or name or ""
    launcher = known_texts.PRODUTIL_NAMES.get(wanted, wanted) or None
    counts = {"total_tasks": total_tasks, "nodesize": nodesize, "hyperthreads": hyperthreads}
    tasks, size, threads = (None if value is None else whole(value, key) for key, value in counts.items())
    result = Implementation(launcher and registry().launcher(launcher).name, None, tasks, size, threads, force)
    if launcher and not force and (absent := Machine.find(result, os.environ).choose().absent):
        raise MPIDisabled(f"The launcher {wanted} cannot run here: {absent}. Give force=True to plan for it anyway.")
    if logger is not None and not silent:
        logger.info("The launcher is %s", result.name())
    return result


def detect_mpi() -> Implementation:
    """The launcher that detection finds, as ``make_mpi`` with no name gives it."""
    return make_mpi()
