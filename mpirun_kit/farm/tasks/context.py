"""What a running task or actor can see and do."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from mpirun_kit.errors import FarmError, InvalidRunArgument
from mpirun_kit.farm.functions import pickles
from mpirun_kit.farm.tasks import requests
from mpirun_kit.farm.wire import attachments
from mpirun_kit.farm.wire.attachments import REFUSED, AddedTask, AddedTasks
from mpirun_kit.farm.wire.blobs import Packed
from mpirun_kit.farm.wire.messages import CALL, Fault, ModuleValues, Options
from mpirun_kit.units import brief

if TYPE_CHECKING:
    from concurrent.futures import Future

_DEFAULTS = Options()
IN_A_FORK = "from a process that a task has forked, as multiprocessing does. Do it in the task itself."


class Child(pickles.Handle):
    """A task that this one added. Give it to a later one as an argument or in ``after=``, or return it."""

    def __init__(self, siblings: list[AddedTask]) -> None:
        self.siblings, self.number = siblings, len(siblings)


class WorkerContext:
    """What the worker process lends to ``current()``. ``post`` gives its end of the actors' mail.

    ``entries`` is None while no tasks may be added.
    """

    def __init__(self, sizes: requests.Sizes, log: Callable[[str], None], post: Callable[[], Any]) -> None:
        self.sizes, self.log, self.post = sizes, log, post
        self.entries: list[AddedTask] | None = None
        self.stop_time: Callable[[], float] = lambda: math.inf  # in seconds since 1970
        self.is_forked = False  # this is a task's copy of its worker
        self.keys: set[str] = set()
        self.module_settings: ModuleValues = ()  # of the running task, which its children get too
        self.current = Current(self)
        self._last_options: tuple[Options, dict[str, Any]] = _DEFAULTS, {}

    def stored_form(self, options: Options) -> dict[str, Any]:
        """The options that are not defaults. Siblings that are alike share one dict, which is pickled once."""
        last, form = self._last_options
        if options != last:
            fields = zip(Options._fields, options, _DEFAULTS, strict=True)
            form = {name: value for name, value, default in fields if value != default}
            self._last_options = options, form
        return form

    def begin(self, name: str) -> None:
        self.current.name, self.entries = name, []
        self.keys.clear()

    def end(self, value: Any) -> tuple[Any, Packed | None]:
        """A call's own value, and the pickle of the tasks that it added."""
        entries, self.entries = self.entries, None
        if not entries:
            return value, None
        forward = value.number if isinstance(value, Child) and value.siblings is entries else None
        return value if forward is None else None, attachments.pack_tasks(AddedTasks(forward, entries))


class Children:
    """Adds tasks from inside a task, with some settings."""

    def __init__(self, worker: WorkerContext, settings: Mapping[str, Any]) -> None:
        self._worker, self._settings = worker, settings

    def options(self, **settings: Any) -> Children:
        """A view whose ``add_child`` and ``add_follow_on`` use these settings: those of ``Farm.options``."""
        return Children(self._worker, {**self._settings, **requests.checked_settings(settings)})

    def add_child(self, work: Any, /, *args: Any, **options: Any) -> Child:
        """Add a task that starts once this one has succeeded. It takes the options of ``Farm.add``."""
        return self._add(work, args, options, follows=False)

    def add_follow_on(self, work: Any, /, *args: Any, **options: Any) -> Child:
        """Add a task that starts after all this one's children, and everything that they added."""
        return self._add(work, args, options, follows=True)

    def _add(self, work: Any, args: tuple[Any, ...], keywords: dict[str, Any], follows: bool) -> Child:
        worker = self._worker
        if worker.is_forked:
            raise FarmError(f"Tasks cannot be added {IN_A_FORK}")
        if (entries := worker.entries) is None:
            raise FarmError("Only a task from add() or submit() can add tasks; map() items, setup and actors cannot.")
        settings, kwargs = requests.split_keywords(keywords, self._settings)
        key = requests.own_key(settings.get("key"))
        if key in worker.keys:
            raise InvalidRunArgument(f"This task has already added one with key={key!r}. Keys must differ.")
        request = requests.make(work, args, kwargs, settings, worker.sizes)
        after = []
        for handle in (*request.inputs, *request.after):
            if not isinstance(handle, Child) or handle.siblings is not entries:
                raise InvalidRunArgument("A new task can depend only on those that the same task added before it.")
            if entries[handle.number].follows and not follows:
                raise InvalidRunArgument("A child cannot wait for a follow-on, since follow-ons wait for all children.")
            after.append(handle.number)
        child = Child(entries)
        options = request.options
        shown = brief(request.name)
        if request.kind == CALL:
            shown = requests.shown_call(request.name, work, args, kwargs)
            if worker.module_settings:
                options = options._replace(module_settings=worker.module_settings)
        refused = isinstance(request.payload, Fault)
        entries.append(
            AddedTask(
                kind=REFUSED if refused else request.kind,
                name=request.name,
                payload=tuple(request.payload) if refused else request.payload,
                options=worker.stored_form(options),
                after=after,
                inputs=len(request.inputs),
                follows=follows,
                key=key,
                shown=shown,
            )
        )
        if key is not None:
            worker.keys.add(key)
        return child


class Current(Children):
    """A running task's view of the farm.

    ``shared`` is the farm's shared data, ``local`` what ``setup`` returned here, and ``name`` the task's name.
    """

    def __init__(self, worker: WorkerContext) -> None:
        super().__init__(worker, {})
        self.shared: Any = None
        self.local: Any = None
        self.name = ""
        self.index: int | None = None  # of a map's item

    @property
    def sender(self) -> str:
        """What an actor knows it as."""
        return self.name if self.index is None else f"{self.name}[{self.index}]"

    @property
    def time_left(self) -> float | None:
        """Seconds until the farm tells its tasks to stop for the end of the job, or None if no end is known."""
        stop_at = self._worker.stop_time()
        return None if stop_at == math.inf else max(0.0, stop_at - time.time())

    def log(self, text: object) -> None:
        """Write a line to the caller's standard error and to the journal."""
        self._worker.log(str(text))

    def send(self, actor: str, message: Any) -> None:
        """Send a message to an actor. It waits while the actor's mailbox is full."""
        self._worker.post().send(actor, message, self.sender)

    def ask(self, actor: str, message: Any) -> Future[Any]:
        """Send a message, and return a Future of what the actor's ``handle`` returns."""
        reply: Future[Any] = self._worker.post().ask(actor, message, self.sender)
        return reply


_workers: list[WorkerContext] = []


def enter(worker: WorkerContext) -> None:
    """Make this process a worker."""
    _workers.append(worker)


def this_worker() -> WorkerContext:
    if not _workers:
        raise FarmError("current() works only inside a farm's task or actor. Run the function with Farm.add or map.")
    return _workers[0]


def current() -> Current:
    """The task or actor that is running in this process."""
    return this_worker().current
