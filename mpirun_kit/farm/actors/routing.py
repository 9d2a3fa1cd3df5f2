"""The coordinator's side of the actors' mail: it routes letters, and tells senders when an actor has gone."""

from mpirun_kit.errors import ActorError, choices
from mpirun_kit.farm.core.actions import Actions
from mpirun_kit.farm.wire.messages import Address, Fault, FromMailboxes, RemoteTraceback, ToMailboxes, Unopened, unknown
from mpirun_kit.units import counted

_GONE = -3, 0  # the address of a sender whose agent has been replaced
_MAX_ERRORS = 1000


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
        self.errors: list[BaseException] = []

    def open(self, name: str, size: int) -> None:
        self._boxes[name] = _Mailbox(size)

    def _deliver(self, address: Address, message: FromMailboxes) -> None:
        if address is None:
            self._actions.for_futures.append(("mail", message))
        elif address != _GONE:
            node, worker = address
            self._actions.messages[node].append(("mail", worker, message))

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
        """The actor's process has ended."""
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

    def forget_workers(self) -> None:
        """The agents have gone, and new ones will number their workers afresh."""
        for box in self._boxes.values():
            box.senders &= {None}
            box.early = list(map(_orphaned, box.early))

    def wind_down(self) -> bool:
        """Once all mail is handled, stop the actors one at a time, oldest first. Return whether all have gone."""
        living = {name: box for name, box in self._boxes.items() if not box.closed}
        if living and not any(box.unhandled or box.stopping for box in living.values()):
            self._stop(*next(iter(living.items())))
        return not living


def _orphaned(message: FromMailboxes) -> FromMailboxes:
    if message[0] != "deliver":
        return message
    kind, name, source, sender, letters, asks, weight = message
    return kind, name, source and _GONE, sender, letters, asks, weight
