"""``Farm``: functions, commands, MPI jobs and actors on one allocation."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import TYPE_CHECKING, Any, TypeVar

from mpirun_kit.errors import ActorError, FarmError, FarmStopped, InvalidRunArgument, InvalidValue, choices
from mpirun_kit.farm import identity, maps, packing, requests
from mpirun_kit.farm.actors import ActorRef
from mpirun_kit.farm.console import Console
from mpirun_kit.farm.coordinator import Policy
from mpirun_kit.farm.engine import Engine
from mpirun_kit.farm.futures import TaskFuture, failure_of
from mpirun_kit.farm.naming import Call, Naming
from mpirun_kit.farm.post import Post
from mpirun_kit.farm.protocol import ACTOR, CALL, CHUNK, Fault, Options
from mpirun_kit.farm.task import READY, Kind, Task
from mpirun_kit.farm.territory import survey
from mpirun_kit.launch.registry import registry
from mpirun_kit.process import signals
from mpirun_kit.units import brief, whole

if TYPE_CHECKING:
    from mpirun_kit.process.watch import Watch

T = TypeVar("T")
_SHOWN = ("log", "verdict", "retry", "rerun", "relaunch", "node_lost", "stopped")


class ShutDown(FarmError, RuntimeError):
    """Executors raise RuntimeError for work that comes after ``shutdown``."""


class Farm(Executor):
    """An executor for the whole allocation, or for this machine outside a job.

    With ``state``, a folder, a rerun of the script takes what is finished from there. ``slots`` limits the CPUs used.
    ``shared`` is sent once to each node. ``setup(shared)`` runs once in each worker, and ``teardown`` is given what it
    returned. ``speculate`` is how many extra copies of a straggler may run; tasks must then be safe to repeat.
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
    ) -> None:
        territory = survey(slots, launcher, site)
        for name, hook in (("setup", setup), ("teardown", teardown)):
            if hook is not None and not callable(hook):
                raise InvalidValue(f"{name}= takes a function of one argument, not {brief(repr(hook))}.")
        try:
            packed = packing.pack_argument(shared), packing.pack_argument((setup, teardown))
        except Exception as error:
            raise InvalidValue(f"shared, setup and teardown must be picklable to reach the nodes: {error}") from error
        self._sizes, self._slots = territory.sizes, sum(territory.slots)
        salt = None if state is None else identity.digest((shared, setup and identity.function_digest(setup))).hex()
        self._naming = Naming(salt)
        policy = Policy(speculate=whole(int(speculate) if speculate in (True, False) else speculate, "speculate", 0))
        python = [os.path.abspath(entry) for entry in sys.path], *packed, self._sizes
        self._engine = Engine(territory, state, Console(_SHOWN), policy, python)
        self._lock = threading.RLock()
        self._sources: list[maps.Source] = []
        self._actors: set[str] = set()
        self._post: Post | None = None
        self._shut = False
        self._environment = requests.Environment()
        self._pid = os.getpid()
        self._signals = contextlib.ExitStack()
        self._signals.enter_context(
            signals.handling(functools.partial(_terminated, weakref.ref(self._engine)), *signals.ENDING)
        )
        self._engine.load(())
        atexit.register(self._at_exit)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Run ``fn(*args, **kwargs)`` on one CPU. All keywords go to ``fn``."""
        return self._enter(requests.call(fn, args, kwargs, Options(cwd=os.getcwd())), (fn, args, kwargs), None, None)

    def add(
        self, work: Any, /, *args: Any, key: object = None, watch: Watch | None = None, **options: Any
    ) -> Future[Any]:
        """Run a function with its arguments, a command, or an MPI job.

        It starts once the tasks in ``after=``, and any among its arguments, have succeeded or, with ``always=True``,
        have ended. ``cpus=``, ``gpus=``, ``timeout=``, ``retries=`` and ``watch=`` say how it runs. ``key=`` names it,
        and vouches for a stored result although the function's code has changed. Other keywords go to the function.
        """
        request = requests.make(work, args, self._sizes, watch=watch, **options)
        kwargs = {name: value for name, value in options.items() if name not in requests.KEYWORDS}
        return self._enter(request, (work, args, kwargs), requests.own_key(key), watch)

    def _enter(self, request: requests.Request, call: Call, key: str | None, watch: Watch | None) -> TaskFuture:
        engine, payload = self._engine, request.payload
        before = []
        for handle in (*request.inputs, *request.after):
            if not isinstance(handle, TaskFuture) or handle._engine is not engine:
                raise InvalidRunArgument(
                    f"{request.name} depends on a task of another farm. Give it that task's result."
                )
            before.append(handle._task)
        kind = engine.launches.kind_of(request.kind, payload, request.options)
        if watch is not None:
            kind.watch = watch
        if request.kind == CALL and not isinstance(payload, Fault):
            payload = requests.intern(payload[0]), payload[1]
        digest = self._naming.digest(request, call, before, vouched=key is not None)
        future = TaskFuture(engine)
        with self._lock:
            self._require_open()
            name = self._naming.key(request.stem or request.name, key)
            future._task = task = Task(
                kind, payload, name, name if key or request.kind == CALL else brief(request.name), digest
            )
            task.sink = future
            if request.inputs:
                task.linked().inputs = before[: len(request.inputs)]
            engine.post(functools.partial(engine.ledger.add, task, before))
        if engine.closed:  # it stopped by itself at this very moment
            future.abandoned(engine.error or ShutDown("The farm has been shut down."))
        return future

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Farm cannot go to its own tasks. Inside one, use current().add_child()")

    def _require_open(self) -> None:
        self._environment.check()
        if self._engine.error is not None:
            raise self._engine.error
        if self._shut:
            raise ShutDown(
                "The farm has been shut down. Add tasks, and read a map with buffersize=, inside its with block."
            )

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Like the built-in ``map``, in order. The work starts now, and finishes even if the results are never read.

        Items are batched automatically, so ``chunksize`` has no effect. ``buffersize`` bounds how far the input is
        read ahead of the results.
        """
        whole(chunksize, "chunksize")
        ahead = None if buffersize is None else whole(buffersize, "buffersize")
        request, engine = requests.call(fn, (), {}, Options(cwd=os.getcwd())), self._engine
        if request.inputs:
            raise InvalidRunArgument("map() cannot wait for other tasks. Use add(), or give it their results.")
        salt = self._naming.salt and identity.digest(
            (identity.function_digest(fn), self._naming.salt, *self._naming.moved(request))
        )
        code = request.payload if isinstance(request.payload, Fault) else request.payload[0]

        def extend(items: list[maps.Item]) -> None:
            for chunk in mapping.extend(engine.ledger, items, 2 * self._slots):
                engine.coordinator.push(chunk)

        def submit(items: list[maps.Item]) -> None:
            with self._lock:
                self._require_open()
                engine.post(functools.partial(extend, items))

        with self._lock:
            self._require_open()
            key = self._naming.key(f"map({request.name})")
            mapping = maps.Mapping(Kind(CHUNK, request.options), key, code, salt or None)
            engine.coordinator.mappings.append(mapping)
            engine.post(lambda: mapping.open(engine.ledger))
        source = maps.Source(mapping, iterables, self._slots, submit)
        results = maps.Results(source, ahead, timeout, self._slots)
        source.feed(ahead or float("inf"))
        if not source.exhausted:
            self._sources.append(source)
        return results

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
        count, size, engine = whole(cpus, "cpus", 0), whole(mailbox, "mailbox"), self._engine
        options = Options(count or min(1, whole(gpus, "gpus", 0)), gpus, count or 1, True, cwd=os.getcwd())
        requests.require_room(actor.__name__, options, self._sizes)
        try:
            recipe = packing.pack_argument((actor, args, kwargs))
        except Exception as error:
            raise ActorError(
                f"{actor.__name__} and its arguments must be picklable to reach a node: {error}"
            ) from error
        with self._lock:
            self._require_open()
            address = name or (
                f"{actor.__name__}#{len(self._actors) + 1}" if actor.__name__ in self._actors else actor.__name__
            )
            if address in self._actors or address == "caller":
                raise ActorError(f"The name {address!r} is taken. Give each actor its own.")
            self._actors.add(address)
            task = Task(Kind(ACTOR, options), recipe, address, address)
            task.state = READY
            engine.post(functools.partial(engine.coordinator.spawn, task, size))
            return ActorRef(address, self._mail())

    def send(self, actor: str, message: Any) -> None:
        """Send a message to an actor by name."""
        self._mail().send(actor, message, "caller")

    def ask(self, actor: str, message: Any) -> Future[Any]:
        """Send a message to an actor by name, and return a Future of the reply."""
        return self._mail().ask(actor, message, "caller")

    def _mail(self) -> Post:
        with self._lock:
            if self._post is None:
                self._require_open()
                engine = self._engine
                self._post = Post(
                    lambda messages: engine.post(functools.partial(engine.coordinator.from_caller, messages))
                )
                engine.caller = self._post
            return self._post

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more work, and end once all of it has ended. ``cancel_futures`` cancels what has not started."""
        engine = self._engine
        try:
            if not self._shut:
                self._last_work(cancel_futures)
            if cancel_futures:
                engine.post(engine.coordinator.cancel_pending)
            engine.finish()
            if wait:
                signals.wait(engine.ended)
        except BaseException as error:
            self._stop(error)
            raise
        if wait:
            self._release()

    def _last_work(self, cancel: bool) -> None:
        """An endless input cannot be finished, so a map is read to its end only if it has one or was never used."""
        with contextlib.suppress(FarmError):
            for source in () if cancel else self._sources:
                while not (source.exhausted or source.closed) and (source.finite or not source.consumed):
                    source.feed(source.read + maps.MAX_CHUNK * self._slots)
                    source.mapping.wait_until_below(2 * maps.MAX_CHUNK * self._slots)
        with self._lock:
            self._shut = True
        if self._post is not None:
            self._post.flush()

    def _stop(self, cause: BaseException) -> None:
        self._shut = True
        self._engine.stop(FarmStopped(f"was stopped by {type(cause).__name__}"))
        signals.wait(self._engine.ended)
        self._release()

    def _release(self) -> None:
        self._signals.close()
        atexit.unregister(self._at_exit)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not isinstance(error, Exception):  # Ctrl-C, SIGTERM or sys.exit
            self._stop(error)
            return
        self.shutdown()
        if error is None and (failure := failure_of(self._engine, bool(self._naming.salt))):
            raise failure

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
                self._stop(KeyboardInterrupt())
            self.shutdown()
            if failure := failure_of(self._engine, bool(self._naming.salt)):
                print(f"mpirun_kit: {failure}", file=sys.stderr)


def _terminated(reference: weakref.ref[Engine], number: int, frame: object) -> None:
    if engine := reference():
        engine.stop(FarmStopped(f"was stopped by {signal.Signals(number).name}"))
    raise SystemExit(os.EX_TEMPFAIL)
