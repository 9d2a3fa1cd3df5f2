"""One process's end of the actors' mail: it batches what is sent, and slows a sender whose window is full."""

from __future__ import annotations

import itertools
import pickle
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from mpirun_kit.errors import ActorError
from mpirun_kit.farm import packing
from mpirun_kit.farm.identity import ATOMS
from mpirun_kit.farm.protocol import Fault
from mpirun_kit.farm.wire import Message

BATCH = 256
UNIT = 4096  # a large message counts as one for each of this many bytes


class _Route:
    """What this process knows of one actor."""

    def __init__(self) -> None:
        self.window: int | None = None  # None until the coordinator has answered
        self.closed = self.sender = ""
        self.letters: list[bytes] = []
        self.asks: dict[int, int] = {}  # from a letter's position to its question's number
        self.weight = 0
        self.waiting: dict[int, Future[Any]] = {}


class Post:
    """``transmit`` takes messages to the coordinator in order; its answers must be given to ``receive``."""

    def __init__(self, transmit: Callable[[list[Message]], object]) -> None:
        self.own_name: str | None = None
        self.inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._transmit = transmit
        self._lock = threading.RLock()
        self._changed, self._unsent = threading.Condition(self._lock), threading.Condition(self._lock)
        self._routes: dict[str, _Route] = {}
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
            route.letters.append(letter)
            route.weight += weight
            route.window -= weight  # type: ignore[operator]
            if route.weight >= BATCH or future is not None:
                self.flush()
            elif not self._dirty:
                self._dirty = True
                self._unsent.notify()

    def ask(self, name: str, message: Any, sender: str) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        self.send(name, message, sender, future)
        return future

    def stop(self, name: str, wait: bool = True) -> None:
        """Stop an actor once it has handled what it has been sent."""
        with self._lock:
            route = self._route(name)
            self.flush(("stop", name))
            self._changed.wait_for(lambda: route.closed or not wait or name == self.own_name)

    def _route(self, name: str) -> _Route:
        if self._ended:
            raise ActorError(f"Cannot reach the actor {name!r}: {self._ended}")
        if name not in self._routes:
            self._routes[name] = _Route()
            self._transmit([("lookup", name)])
        route = self._routes[name]
        self._changed.wait_for(lambda: route.window is not None or route.closed)
        if route.window is None:
            self._routes.pop(name, None)  # it may yet be spawned
            raise ActorError(route.closed)
        return route

    def _make_way(self, name: str, sender: str) -> _Route:
        route = self._route(name)
        self.flush()
        self._changed.wait_for(lambda: (route.window or 0) > 0 or route.closed or name == self.own_name)
        if route.closed:
            raise ActorError(route.closed)
        route.sender = sender
        return route

    def flush(self, *then: Message) -> None:
        """Send what is waiting, followed by ``then``."""
        with self._lock:
            messages: list[Message] = []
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

    def receive(self, message: Message) -> None:
        kind, name = message[:2]
        if kind in ("deliver", "finish"):
            self.inbox.put(message)
            return
        answers: list[tuple[Future[Any], bytes | Fault | BaseException]] = []
        with self._lock:
            if (route := self._routes.get(name)) is None:
                return
            if kind == "credit":
                route.window = (route.window or 0) + message[2]
            elif kind == "reply" and message[2] in route.waiting:
                answers.append((route.waiting.pop(message[2]), message[3]))
            elif kind == "closed":
                route.closed = message[2]
                answers += [(route.waiting.pop(number), ActorError(route.closed)) for number in list(route.waiting)]
            self._changed.notify_all()
        for future, answer in answers:
            try:
                if not isinstance(answer, bytes):
                    raise packing.exception_for(f"The actor {name}", answer) if isinstance(answer, Fault) else answer
                future.set_result(pickle.loads(answer))
            except Exception as error:
                future.set_exception(error)

    def close(self, reason: str) -> None:
        """Fail all who wait, now and later."""
        with self._lock:
            self._ended = reason
            self._unsent.notify()
            names = [name for name, route in self._routes.items() if not route.closed]
        for name in names:
            self.receive(("closed", name, f"Cannot reach the actor {name!r}: {reason}"))


def _pack(message: Any, name: str) -> bytes:
    try:
        return (
            pickle.dumps(message, 5)
            if type(message) is tuple and packing.plain(message)
            else packing.pack_argument(message)
        )
    except Exception as error:
        raise ActorError(f"The message for {name!r} cannot be pickled: {error}") from error
