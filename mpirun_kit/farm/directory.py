"""The coordinator's side of the actors' mail: it routes letters, and tells senders when an actor has gone."""

from __future__ import annotations

from collections.abc import Callable

from mpirun_kit.errors import ActorError, choices
from mpirun_kit.farm import packing
from mpirun_kit.farm.protocol import Fault
from mpirun_kit.farm.wire import Message
from mpirun_kit.units import counted

Address = tuple[int, int] | None  # a node and one of its workers, or None for the caller


class _Mailbox:
    def __init__(self, size: int) -> None:
        self.size = size
        self.address: Address = None
        self.early: list[Message] = []  # until its process is up
        self.senders: set[Address] = set()
        self.unhandled = self.untold = 0  # letters on their way; those of them that expect no reply
        self.stopping = False
        self.closed = ""


class Directory:
    """``errors`` holds what no asker was there to hear."""

    def __init__(self, deliver: Callable[[Address, Message], None]) -> None:
        self._deliver = deliver
        self._boxes: dict[str, _Mailbox] = {}
        self.errors: list[BaseException] = []

    def open(self, name: str, size: int) -> None:
        self._boxes[name] = _Mailbox(size)

    def receive(self, source: Address, message: Message) -> None:
        kind, name = message[:2]
        if (box := self._boxes.get(name)) is None:
            self._deliver(source, ("closed", name, f"There is no actor {name!r}. {choices(str(name), self._boxes)}"))
        elif kind == "lookup":
            box.senders.add(source)
            self._deliver(source, ("credit", name, box.size))
            if box.closed:
                self._deliver(source, ("closed", name, box.closed))
        elif kind == "send":
            letters, asks, weight = message[3:]
            if box.closed or box.stopping:
                self._lost(name, len(letters) - len(asks), box.closed or "It was stopping.")
                self._deliver(source, ("credit", name, weight))
            else:
                box.unhandled += len(letters)
                box.untold += len(letters) - len(asks)
                self._forward(box, ("deliver", name, source, *message[2:]))
        elif kind == "stop":
            self._stop(name, box)
        elif kind == "up":
            box.address = source
            for early in box.early:
                self._forward(box, early)
            box.early = []
        elif kind == "handled":
            sender, count, asked, weight = message[2:]
            box.unhandled, box.untold = box.unhandled - count, box.untold - count + asked
            self._deliver(sender, ("credit", name, weight))
        elif kind == "reply":
            self._deliver(message[2], ("reply", name, *message[3:]))
        elif len(self.errors) < 1000:  # an exception in handle(), with nobody asking
            self.errors.append(packing.exception_for(f"The actor {name}", message[2]))

    def _forward(self, box: _Mailbox, message: Message) -> None:
        if box.address is None:
            box.early.append(message)
        else:
            self._deliver(box.address, message)

    def _stop(self, name: str, box: _Mailbox) -> None:
        if not box.stopping and not box.closed:
            box.stopping = True
            self._forward(box, ("finish", name))

    def _lost(self, name: str, count: int, why: str) -> None:
        if count and len(self.errors) < 1000:
            self.errors.append(ActorError(f"{counted(count, 'message')} to {name!r} may not have been handled. {why}"))

    def ended(self, name: str, fault: Fault | None) -> None:
        """The actor's process has ended."""
        box = self._boxes[name]
        box.closed = (
            f"The actor {name!r} has stopped." if fault is None else f"The actor {name!r} is dead: it {fault.message}."
        )
        for sender in box.senders:
            self._deliver(sender, ("closed", name, box.closed))
        if fault is not None and (box.untold or not box.unhandled):  # otherwise its askers have been told
            error = ActorError(box.closed + (f" {counted(box.untold, 'message')} may be lost." if box.untold else ""))
            error.__cause__ = packing.RemoteTraceback(fault.detail) if fault.detail else None
            self.errors.append(error)

    def forget_workers(self) -> None:
        """The agents have gone, and new ones will number their workers afresh."""
        for box in self._boxes.values():
            box.senders &= {None}
            box.early = [m if m[0] != "deliver" or m[2] is None else (*m[:2], (-3, 0), *m[3:]) for m in box.early]

    def wind_down(self) -> bool:
        """Once all mail is handled, stop the actors one at a time, oldest first. Return whether all have gone."""
        living = {name: box for name, box in self._boxes.items() if not box.closed}
        if living and not any(box.unhandled or box.stopping for box in living.values()):
            self._stop(*next(iter(living.items())))
        return not living
