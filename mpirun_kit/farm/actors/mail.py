"""One process's end of the actors' mail: it batches what is sent, and slows a sender whose window is full."""

import functools
import itertools
import pickle
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from mpirun_kit.errors import ActorError
from mpirun_kit.farm.functions import pickles
from mpirun_kit.farm.functions.digests import ATOMS
from mpirun_kit.farm.wire.blobs import Packed, loads
from mpirun_kit.farm.wire.messages import Delivery, Fault, FromMailboxes, Result, ToMailboxes, unknown
from mpirun_kit.farm.wire.serial_executor import CallbackFuture, SerialExecutor, Step

BATCH = 256
UNIT = 4096  # a large message counts as one for each of this many bytes


class _Reply(CallbackFuture):
    """The Future of an ``ask``. It is in ``unread`` while it has a failure that nobody has asked for."""

    def __init__(self, callbacks: SerialExecutor, unread: dict[Future[Any], BaseException]) -> None:
        super().__init__(callbacks)
        self._unread = unread

    def set_exception(self, exception: BaseException | None) -> None:
        if exception is not None:
            self._unread[self] = exception
        super().set_exception(exception)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._unread.pop(self, None)
        return error

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result(0)


class _Window:
    """What this process knows of one actor."""

    def __init__(self) -> None:
        self.window: int | None = None  # None until the coordinator has answered
        self.closed = self.sender = ""
        self.letters: list[Packed] = []
        self.asks: dict[int, int] = {}  # from a letter's position to its question's number
        self.weight = 0
        self.waiting: dict[int, Future[Any]] = {}


class MailClient:
    """One process's end of the actors' mail.

    ``transmit`` takes messages to the coordinator in order; its answers must be given to ``receive``.

    ``defer`` is given the unpickling of each reply. ``callbacks`` runs those of the replies' Futures.
    """

    def __init__(
        self,
        transmit: Callable[[list[ToMailboxes]], object],
        defer: Callable[[Step], object],
        callbacks: SerialExecutor,
        on_send: Callable[[str, Packed, bool], object] = lambda *_: None,
    ) -> None:
        self._on_send = on_send  # given the actor, the message, and whether the sender waits for the actor
        self.unread_failures: dict[Future[Any], BaseException] = {}
        self.own_name: str | None = None
        self.inbox: queue.SimpleQueue[Delivery | None] = queue.SimpleQueue()  # None says to finish
        self._transmit, self._defer, self._callbacks = transmit, defer, callbacks
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._unsent = threading.Condition(self._lock)
        self._routes: dict[str, _Window] = {}
        self._numbers = itertools.count(1)
        self._dirty = False
        self._ended = ""
        threading.Thread(target=self._flush_soon, name="mpirun_kit post", daemon=True).start()

    def send(self, name: str, message: Any, sender: str, future: Future[Any] | None = None) -> None:
        letter = pickle.dumps(message, 5) if type(message) in ATOMS else _pack(message, name)
        weight = 1 + len(letter) // UNIT
        with self._lock:
            route = self._routes.get(name)
            if route is None or route.window is None or route.window <= 0 or route.closed or route.sender != sender:
                route = self._make_way(name, sender)
            if future is not None:
                route.asks[len(route.letters)] = number = next(self._numbers)
                route.waiting[number] = future
            self._on_send(name, letter, future is not None)
            route.letters.append(letter)
            route.weight += weight
            route.window -= weight  # type: ignore[operator]
            if route.weight >= BATCH or future is not None:
                self.flush()
            elif not self._dirty:
                self._dirty = True
                self._unsent.notify()

    def ask(self, name: str, message: Any, sender: str) -> Future[Any]:
        future = _Reply(self._callbacks, self.unread_failures)
        future.set_running_or_notify_cancel()
        self.send(name, message, sender, future)
        return future

    def stop(self, name: str) -> None:
        """Stop an actor once it has handled what it has been sent."""
        with self._lock:
            route = self._route(name)
            self._on_send(name, b"", True)
            self.flush(("stop", name))
            self._changed.wait_for(lambda: route.closed or name == self.own_name)

    def _route(self, name: str) -> _Window:
        if self._ended:
            raise ActorError(f"Cannot reach the actor {name!r}: {self._ended}")
        if name not in self._routes:
            self._routes[name] = _Window()
            self._transmit([("lookup", name)])
        route = self._routes[name]
        self._changed.wait_for(lambda: route.window is not None or route.closed)
        if route.window is None:
            self._routes.pop(name, None)  # it may yet be spawned
            raise ActorError(route.closed)
        return route

    def _make_way(self, name: str, sender: str) -> _Window:
        route = self._route(name)
        self.flush()
        self._changed.wait_for(lambda: (route.window or 0) > 0 or route.closed or name == self.own_name)
        if route.closed:
            raise ActorError(route.closed)
        route.sender = sender
        return route

    def flush(self, *then: ToMailboxes) -> None:
        """Send what is waiting, followed by ``then``."""
        with self._lock:
            messages: list[ToMailboxes] = []
            for name, route in self._routes.items():
                if route.letters:
                    messages.append(("send", name, route.sender, route.letters, route.asks, route.weight))
                    route.letters, route.asks, route.weight = [], {}, 0
            if messages or then:
                self._transmit([*messages, *then])

    def _flush_soon(self) -> None:
        with self._lock:
            while not self._ended:
                self._unsent.wait_for(lambda: self._dirty or self._ended)
                self._unsent.wait(0.001)  # let a burst gather
                self._dirty = False
                self.flush()

    def receive(self, message: FromMailboxes) -> None:
        """Take one of the coordinator's messages. It never waits."""
        if message[0] == "deliver" or message[0] == "finish":
            self.inbox.put(message if message[0] == "deliver" else None)
            return
        name = message[1]
        with self._lock:
            if (route := self._routes.get(name)) is None:
                return
            if message[0] == "credit":
                route.window = (route.window or 0) + message[2]
            elif message[0] == "reply":
                if (future := route.waiting.pop(message[2], None)) is not None:
                    self._defer(functools.partial(_answer, future, name, message[3]))
            elif message[0] == "closed":
                route.closed = message[2]
                while route.waiting:
                    self._defer(functools.partial(route.waiting.popitem()[1].set_exception, ActorError(route.closed)))
            else:
                unknown(message)
            self._changed.notify_all()

    def close(self, reason: str) -> None:
        """Fail all who wait, now and later."""
        with self._lock:
            self._ended = reason
            self._unsent.notify()
            names = [name for name, route in self._routes.items() if not route.closed]
        for name in names:
            self.receive(("closed", name, f"Cannot reach the actor {name!r}: {reason}"))


def _answer(future: Future[Any], name: str, answer: Result) -> None:
    if isinstance(answer, Fault):
        future.set_exception(pickles.exception_for(f"The actor {name}", answer))
        return
    try:
        value = loads(answer)
    except BaseException as error:
        future.set_exception(ActorError(f"The reply of {name!r} cannot be unpickled here: {error!r}"))
    else:
        future.set_result(value)


def _pack(message: Any, name: str) -> Packed:
    try:
        return pickles.pack_argument(message)
    except Exception as error:
        raise ActorError(f"The message for {name!r} cannot be pickled: {error}") from error
