"""``Farm``: functions, commands, MPI jobs and actors on one allocation."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import signal
import sys
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from typing import Any

from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.errors import ActorError, FarmStopped, InvalidRunArgument, InvalidValue, choices
from mpirun_kit.farm.actors import ActorRef, MailClient
from mpirun_kit.farm.client import futures
from mpirun_kit.farm.client.futures import FutureContext, Notifier
from mpirun_kit.farm.client.submit import Identifier, ScriptCode, Submitter, View
from mpirun_kit.farm.core.coordinator import FarmOutcome, Policy
from mpirun_kit.farm.engine.event_thread import Engine
from mpirun_kit.farm.engine.farm_nodes import find_nodes
from mpirun_kit.farm.functions import own_modules, pickles
from mpirun_kit.farm.report.console import Console
from mpirun_kit.farm.tasks import requests
from mpirun_kit.farm.tasks.tasks import Task, TaskSpec
from mpirun_kit.farm.wire.messages import ACTOR, WAIT, Options, WorkerSettings
from mpirun_kit.process import signals
from mpirun_kit.units import brief, counted, whole

own_modules.note_loaded()  # as early as can be, since their files may be edited while the script runs


class Farm(View, Executor):
    """An executor for the whole allocation, or for this machine outside a job.

    With ``state``, a folder, a rerun of the script takes what is finished from there. ``slots`` limits the CPUs used.
    ``shared`` is sent once to each node. ``setup(shared)`` runs once in each worker, and ``teardown`` is given what it
    returned. ``speculate`` is how many extra copies of a straggler may run; tasks must then be safe to repeat.
    ``keep_done`` reuses finished work whatever has changed since. ``grace`` is how long before the end of the job
    the tasks are told to stop. ``dry_run`` runs nothing, and says at the end what would run and why. ``exclude``
    names hosts to leave out.
    """

    def __init__(
        self,
        state: str | os.PathLike[str] | None = None,
        slots: int | None = None,
        launcher: str | None = None,
        shared: Any = None,
        setup: Callable[[Any], Any] | None = None,
        teardown: Callable[[Any], object] | None = None,
        *,
        speculate: int = 0,
        site: str | os.PathLike[str] | None = None,
        keep_done: bool = False,
        grace: float | str | None = None,
        dry_run: bool = False,
        exclude: str | Iterable[str] = (),
    ) -> None:
        self._is_dry = requests.is_dry(dry_run)
        resources = find_nodes(slots, launcher, site, exclude)
        for name, hook in (("setup", setup), ("teardown", teardown)):
            if hook is not None and not callable(hook):
                raise InvalidValue(f"{name}= takes a function of one argument, not {brief(repr(hook))}.")
        try:
            data, data_reach = pickles.with_reach(shared)
            hooks, hooks_reach = pickles.with_reach((setup, teardown))
        except Exception as error:
            raise InvalidValue(f"shared, setup and teardown must be picklable to reach the nodes: {error}") from error
        copies = whole(int(speculate) if speculate in (True, False) else speculate, "speculate", 0)
        self._sizes, self._resumable = resources.sizes, state is not None
        self._slots = resources.slots
        path = [os.path.abspath(entry) for entry in sys.path]
        code = ScriptCode(data_reach | hooks_reach)
        settings = tuple(each for each in code.reached_by(code.with_common(frozenset()))[1].values if each[3])
        python = WorkerSettings(path, list(sys.argv), data, hooks, self._sizes, {}, settings, self._resumable)
        policy = Policy(speculate=copies, keep_done=bool(keep_done), dry_run=self._is_dry)
        self._notifier = Notifier(Console(("log", "rerun", "stopped"), unit="task"))
        members = resources.members(requests.samplers(), grace=grace)
        self._engine = engine = Engine(resources, members, state, self._notifier, policy, python)
        self._home = FutureContext(engine, self._notifier, self._is_dry)
        identifier = Identifier(engine, code, (shared, setup) if self._resumable else None, policy.keep_done)
        super().__init__(Submitter(self._home, resources, code, identifier, python.log_levels), {})
        self._actors: set[str] = set()
        self._pid = os.getpid()
        self._signals = contextlib.ExitStack()
        handler = functools.partial(_terminated, weakref.ref(engine), self._pid)
        self._signals.enter_context(signals.handling(handler, *resources.ending_signals))
        notices = signals.free_notices()
        self._signals.enter_context(signals.handling(functools.partial(_pass_on, weakref.ref(engine)), *notices))
        atexit.register(self._at_exit)
        futures.report_stops()

    @property
    def slots(self) -> int:
        """How many CPUs the farm has, less those that it is leaving to the script's launches."""
        return (self._engine.sharing and self._engine.sharing.free_slots) or self._slots

    _max_workers = slots  # dask reads it

    def wait_for(
        self, path: str | os.PathLike[str], timeout: float | str | None = None, until: Future[Any] | None = None
    ) -> Future[str]:
        """A task that holds no slot, and whose result is ``path`` once that file is whole.

        It fails after ``timeout``, or if the task ``until`` ends without the file.
        """
        return self._submitter.wait_for(path, timeout, until)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Farm cannot go to its own tasks. Inside one, use current().add_child()")

    def spawn(
        self,
        actor: type | str,
        /,
        *args: Any,
        name: str | None = None,
        cpus: int = 0,
        gpus: int = 0,
        mailbox: int = 2048,
        **kwargs: Any,
    ) -> ActorRef:
        """Start ``actor(*args, **kwargs)`` in a process of its own. ``actor`` is a class, or a plugin's name for one.

        Each sender may have ``mailbox`` messages waiting. The actor holds no slot unless it asks for ``cpus``.
        """
        if isinstance(actor, str):
            known = {key: kind for offered in registry().call("actor_types") for key, kind in offered.items()}
            if actor not in known:
                raise ActorError(f"There is no actor type {actor!r}. {choices(actor, known)}{registry().failures()}")
            name, actor = name or (None if actor in self._actors else actor), known[actor]
        if not isinstance(actor, type) or not hasattr(actor, "handle"):
            raise InvalidRunArgument(f"spawn() takes a class with a handle(self, message) method, not {actor!r}.")
        if self._is_dry:
            raise pickles.EndOfDryRun(f"A dry run starts no actor, such as {actor.__name__}.")
        cpus, gpus, size = whole(cpus, "cpus", 0), whole(gpus, "gpus", 0), whole(mailbox, "mailbox")
        options = Options(cpus=cpus or min(1, gpus), gpus=gpus, threads=cpus or 1, pin=True, cwd=os.getcwd())
        requests.require_room(actor.__name__, options, self._sizes)
        try:
            recipe, reach = pickles.with_reach((actor, args, kwargs))
        except Exception as error:
            raise ActorError(
                f"{actor.__name__} and its arguments must be picklable to reach a node: {error}"
            ) from error
        with self._submitter.lock:
            self._submitter.require_open()
            post = self._mail()
            address = name or (
                f"{actor.__name__}#{len(self._actors) + 1}" if actor.__name__ in self._actors else actor.__name__
            )
            if address in self._actors or address == "caller":
                raise ActorError(f"The name {address!r} is taken. Give each actor its own.")
            options = self._submitter.as_now(requests.TaskRequest(ACTOR, address, recipe, options, reach=reach)).options
            self._actors.add(address)
            self._engine.post(
                self._engine.coordinator.spawn, Task(TaskSpec(ACTOR, options), recipe, address, address), size
            )
            return ActorRef(address, post)

    def send(self, actor: str, message: Any) -> None:
        """Send a message to an actor by name."""
        self._mail().send(actor, message, "caller")

    def ask(self, actor: str, message: Any) -> Future[Any]:
        """Send a message to an actor by name, and return a Future of the reply."""
        return self._mail().ask(actor, message, "caller")

    def _mail(self) -> MailClient:
        notifier, engine = self._notifier, self._engine
        with self._submitter.lock:
            if notifier.post is None:
                self._submitter.require_open()
                notifier.post = MailClient(
                    lambda sent: engine.post(engine.coordinator.mail, sent), notifier.after_output, notifier.callbacks
                )
            return notifier.post

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more work, and end once all of it has ended. ``cancel_futures`` cancels what has not started.

        Raises ``FarmStopped`` if the farm is stopped with work left. A failure that the script has still not looked at
        when it ends makes it fail.
        """
        self._shut_down(wait, cancel_futures)
        if wait and (failure := self._failure()):
            if isinstance(self._engine.error, FarmStopped):
                raise failure
            atexit.register(self._at_exit)

    def _shut_down(self, wait: bool = True, cancel_futures: bool = False, has_script_failed: bool = False) -> None:
        """Take no more work. A script that has failed makes no more files, and reads no more of an endless map."""
        engine = self._engine
        try:
            self._submitter.close(finish_maps=not cancel_futures, only_sized=has_script_failed)
            self._notifier.flush_mail()
            if cancel_futures:
                engine.post(engine.coordinator.cancel_pending)
            engine.post(engine.coordinator.finish, abandons_waits=has_script_failed)
            if wait:
                self._wait()
        except BaseException as error:
            self._stop(error)
            raise

    def _stop(self, cause: BaseException) -> None:
        self._submitter.close(finish_maps=False)
        self._engine.stop(FarmStopped(f"was stopped by {type(cause).__name__}"))
        self._wait()

    def _wait(self) -> None:
        signals.wait(self._engine.closed if self._notifier.on_own_thread else self._engine.ended)
        self._signals.close()
        if self._is_dry:
            self._is_dry = False
            print(*_would_run(self._engine.outcome), sep="\n", flush=True)
        atexit.unregister(self._at_exit)

    def _failure(self) -> BaseException | None:
        return self._home.failure(self._resumable)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if os.getpid() != self._pid:  # a fork of the script, which has no engine
            return
        if error is not None and not isinstance(error, Exception):  # Ctrl-C, SIGTERM or sys.exit
            self._stop(error)
            if isinstance(error, SystemExit) and error.code == os.EX_TEMPFAIL and (failure := self._failure()):
                self._notifier.console.say(self._engine.outcome.cut_off.sentence("task") or str(failure))
            return
        self._shut_down(has_script_failed=error is not None)
        if isinstance(error, pickles.EndOfDryRun):
            print(f"It could not follow the script further: {error}")
        if error is None and (failure := self._failure()):
            raise failure

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            uncaught = getattr(sys, "last_value", None)
            if isinstance(uncaught, KeyboardInterrupt):
                self._stop(uncaught)
            self._shut_down(has_script_failed=uncaught is not None)
            if (failure := self._failure()) and not isinstance(uncaught, FarmStopped):
                print(f"mpirun-kit: {failure}", file=sys.stderr)
                if uncaught is None:
                    futures.replace_exit_status(os.EX_TEMPFAIL if isinstance(failure, FarmStopped) else 1)


def _would_run(outcome: FarmOutcome) -> list[str]:
    tasks = [(str(task), why) for task, why in outcome.would_run if task.spec.kind != WAIT]
    lines = [f"{name} would run, since {why or 'no run has finished it'}" for name, why in tasks]
    lines += [f"{counted(each.would_run, 'item')} of {each.name} would run" for each in outcome.maps if each.would_run]
    count = len(tasks) + sum(each.would_run for each in outcome.maps)
    return [*lines, f"{counted(count, 'task')} would run, and {outcome.counts['reused']:,} would be reused."]


def _pass_on(reference: weakref.ref[Engine], number: int, frame: object) -> None:
    if engine := reference():
        engine.pass_on(number)


def _terminated(reference: weakref.ref[Engine], pid: int, number: int, frame: object) -> None:
    if os.getpid() != pid:  # a helper that the script forked must end as it would have
        signals.die_of(number)
    elif engine := reference():
        engine.stop(FarmStopped(f"was stopped by {signal.Signals(number).name}"), is_from_outside=True)
    raise SystemExit(os.EX_TEMPFAIL)
