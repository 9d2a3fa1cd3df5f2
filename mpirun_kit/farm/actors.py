"""Actors, which are long-lived objects with a mailbox, and both ends of their mail.

Each process batches what it sends, and waits when its window is full. The coordinator routes the letters, and keeps
an actor from hearing one twice when a task runs twice.
"""

from __future__ import annotations

import functools
import itertools
import pickle
import queue
import threading
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from mpirun_kit.errors import ActorError, choices
from mpirun_kit.farm.functions import pickles
from mpirun_kit.farm.functions.digests import ATOMS
from mpirun_kit.farm.tasks.actions import Actions
from mpirun_kit.farm.tasks.context import current, this_worker
from mpirun_kit.farm.wire.attachments import Letters
from mpirun_kit.farm.wire.blobs import Packed, loads
from mpirun_kit.farm.wire.messages import (
    Address,
    Delivery,
    Fault,
    FromMailboxes,
    RemoteTraceback,
    Result,
    ToMailboxes,
    Unopened,
    unknown,
)
from mpirun_kit.farm.wire.serial_executor import CallbackFuture, SerialExecutor, Step
from mpirun_kit.units import counted

BATCH = 256
UNIT = 4096  # a large message counts as one for each of this many bytes

_GONE = -3, 0  # the address of a sender that ran in an earlier run
_MAX_ERRORS = 1000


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


class Actor:
    """Subclass it, write ``handle``, and start it with ``Farm.spawn``. It has a process to itself.

    ``name`` is its address. During ``handle``, ``sender`` is "caller", or the name of the task or actor that sent.
    """

    name = ""
    sender = ""

    def handle(self, message: Any) -> Any:
        """Deal with one message. What it returns is the reply, if the sender asked for one."""
        raise NotImplementedError(f"{type(self).__name__} must define handle(self, message)")

    def close(self) -> None:
        """Called once, after the last message."""

    def send(self, actor: str, message: Any) -> None:
        """Send to an actor by name. Sending to itself never waits."""
        current().send(actor, message)

    def ask(self, actor: str, message: Any) -> Future[Any]:
        """Send to an actor by name, and return a Future of the reply."""
        return current().ask(actor, message)

    def stop(self) -> None:
        """Stop once the messages already in the mailbox are handled."""
        this_worker().post().stop(current().name)


class ActorRef:
    """An actor's address. It can be given to tasks and to other actors."""

    def __init__(self, name: str, post: MailClient | None = None) -> None:
        self.name, self._own_post = name, post

    def _end(self) -> tuple[MailClient, str]:
        return (self._own_post, "caller") if self._own_post else (this_worker().post(), current().sender)

    def send(self, message: Any) -> None:
        """Send a message. It waits while the mailbox is full."""
        post, sender = self._end()
        post.send(self.name, message, sender)

    def ask(self, message: Any) -> Future[Any]:
        """Send a message, and return a Future of the reply."""
        post, sender = self._end()
        return post.ask(self.name, message, sender)

    def stop(self) -> None:
        """Wait until the actor has handled its mailbox and ended."""
        self._end()[0].stop(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorRef, (self.name,)

    def __repr__(self) -> str:
        return f"<actor {self.name!r}>"


class Heard:
    """What one actor has heard from one task or item, as a hash of each message.

    A later attempt must say the same again, which is then dropped.
    """

    def __init__(self) -> None:
        self._hashes = array("q")
        self._said: dict[int, int] = {}  # how many messages each attempt has sent
        self._differs = False

    def repeated(self, attempt: int, letters: Sequence[Packed]) -> int:
        """How many of these, from the first, the actor has already."""
        start = self._said.get(attempt, 0)
        self._said[attempt] = start + len(letters)
        hashes = array("q", map(hash, letters))
        known = self._hashes[start : start + len(letters)]
        self._differs = self._differs or known != hashes[: len(known)]
        self._hashes.extend(hashes[len(known) :])
        return 0 if self._differs else len(known)

    def is_all_from(self, attempt: int) -> bool:
        """Whether the actor has heard just what this attempt said."""
        return not self._differs and self._said.get(attempt, 0) == len(self._hashes)


class _Mailbox:
    """One actor's address, and the count of the mail on its way to it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.address: Address = None
        self.early: list[FromMailboxes] = []  # until its process is up
        self.senders: set[Address] = set()
        self.unhandled = self.untold = 0  # letters on their way; those of them that expect no reply
        self.stopping = False
        self.closed = ""


class Mailboxes:
    """Routes mail between senders and actors. ``errors`` holds what no asker was there to hear."""

    def __init__(self, actions: Actions) -> None:
        self._actions = actions
        self._boxes: dict[str, _Mailbox] = {}
        self._heard: dict[int, dict[str, dict[str, Heard]]] = {}  # by a task's id, the sender's name and the actor's
        self._has_warned = False
        self.errors: list[BaseException] = []

    def open(self, name: str, size: int) -> None:
        self._boxes[name] = _Mailbox(size)

    def _deliver(self, address: Address, message: FromMailboxes) -> None:
        if address is None:
            self._actions.for_futures.append(("mail", message))
        elif address != _GONE:
            node, worker = address
            self._actions.messages[node].append(("mail", worker, message))

    def from_task(self, source: Address, message: ToMailboxes, task: int | None, attempt: int) -> None:
        """Route a worker's mail, less what the actor has heard. ``task`` is as ``Attempts.sender_of`` gives it."""
        if message[0] == "send" and task != 0:
            _, name, sender, letters, asks, weight = message
            repeated = len(letters)
            if task is not None:
                heard = self._heard.setdefault(task, {}).setdefault(sender, {}).setdefault(name, Heard())
                repeated = heard.repeated(attempt, letters)
            if repeated:  # a question needs its answer again
                kept = [at for at in range(len(letters)) if at >= repeated or at in asks]
                asks = {new: asks[old] for new, old in enumerate(kept) if old in asks}
                message = "send", name, sender, [letters[at] for at in kept], asks, weight
        self.receive(source, message)

    def has_heard(self, task: int) -> bool:
        return task in self._heard

    def sender_succeeded(self, task: int, attempt: int, item: str | None = None) -> None:
        """Note an error if an actor has heard anything but this attempt. ``item`` names one of a map."""
        if task not in self._heard:
            return
        senders = self._heard.pop(task) if item is None else {item: self._heard[task].pop(item, {})}
        for sender, actors in senders.items():
            for name, heard in actors.items():
                if not heard.is_all_from(attempt) and len(self.errors) < _MAX_ERRORS:
                    self.errors.append(
                        ActorError(
                            f"The actor {name!r} has heard from two attempts at {sender}, which said different things. "
                            "Send as a task's last step, or run the script again with a state folder."
                        )
                    )

    def replay(self, sender: str, letters: Letters | None, are_stored: bool = True) -> None:
        """Send again what a reused task once sent, since an actor starts afresh in each run."""
        if not are_stored and self._boxes and not self._has_warned:
            self._has_warned = True
            message = "is reused, and its run did not store messages to actors. If it sent any, forget it"
            self._actions.for_console.append(("event", "warning", sender, message))
        by_actor: dict[str, list[Packed]] = {}
        for name, letter in letters or ():
            by_actor.setdefault(name, []).append(letter)
        for name, own in by_actor.items():
            if name in self._boxes:
                self.receive(_GONE, ("send", name, sender, own, {}, 0))
            else:
                self._lost(name, len(own), f"{sender} sent them in an earlier run, and there is now no such actor.")

    def receive(self, source: Address, message: ToMailboxes) -> None:
        name = message[1]
        if (box := self._boxes.get(name)) is None:
            self._deliver(source, ("closed", name, f"There is no actor {name!r}. {choices(str(name), self._boxes)}"))
        elif message[0] == "lookup":
            box.senders.add(source)
            self._deliver(source, ("credit", name, box.size))
            if box.closed:
                self._deliver(source, ("closed", name, box.closed))
        elif message[0] == "send":
            _, _, sender, letters, asks, weight = message
            if box.closed or box.stopping:
                self._lost(name, len(letters) - len(asks), box.closed or "It was stopping.")
                self._deliver(source, ("credit", name, weight))
            else:
                box.unhandled += len(letters)
                box.untold += len(letters) - len(asks)
                self._forward(box, ("deliver", name, source, sender, letters, asks, weight))
        elif message[0] == "stop":
            self._stop(name, box)
        elif message[0] == "up":
            box.address = source
            for early in box.early:
                self._forward(box, early)
            box.early = []
        elif message[0] == "handled":
            _, _, origin, count, asked, weight = message
            box.unhandled -= count
            box.untold -= count - asked
            self._deliver(origin, ("credit", name, weight))
        elif message[0] == "answer":
            _, _, origin, question, result = message
            self._deliver(origin, ("reply", name, question, result))
        elif message[0] == "fault":  # an exception in handle(), with nobody asking
            if len(self.errors) < _MAX_ERRORS:
                self.errors.append(Unopened(f"The actor {name}", message[2], ""))
        else:
            unknown(message)

    def _forward(self, box: _Mailbox, message: FromMailboxes) -> None:
        if box.address is None:
            box.early.append(message)
        else:
            self._deliver(box.address, message)

    def _stop(self, name: str, box: _Mailbox) -> None:
        if not box.stopping and not box.closed:
            box.stopping = True
            self._forward(box, ("finish", name))

    def _lost(self, name: str, count: int, why: str) -> None:
        if count and len(self.errors) < _MAX_ERRORS:
            self.errors.append(ActorError(f"{counted(count, 'message')} to {name!r} may not have been handled. {why}"))

    def ended(self, name: str, fault: Fault | None) -> None:
        """Close the mailbox of an actor whose process has ended, and tell its senders."""
        box = self._boxes[name]
        box.closed = (
            f"The actor {name!r} has stopped." if fault is None else f"The actor {name!r} is dead: it {fault.message}."
        )
        for sender in box.senders:
            self._deliver(sender, ("closed", name, box.closed))
        if fault is not None and (box.untold or not box.unhandled):  # otherwise its askers have been told
            error = ActorError(box.closed + (f" {counted(box.untold, 'message')} may be lost." if box.untold else ""))
            error.__cause__ = RemoteTraceback(fault.detail) if fault.detail else None
            self.errors.append(error)

    def wind_down(self) -> bool:
        """Once all mail is handled, stop the actors one at a time, oldest first. Return whether all have gone."""
        living = {name: box for name, box in self._boxes.items() if not box.closed}
        if living and not any(box.unhandled or box.stopping for box in living.values()):
            self._stop(*next(iter(living.items())))
        return not living
