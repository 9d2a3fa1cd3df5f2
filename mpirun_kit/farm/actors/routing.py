"""The coordinator's side of the actors' mail: it routes letters, and tells senders when an actor has gone."""

from mpirun_kit.errors import ActorError, choices
from mpirun_kit.farm.actors.repeats import Heard
from mpirun_kit.farm.tasks.actions import Actions
from mpirun_kit.farm.wire.blobs import Packed
from mpirun_kit.farm.wire.messages import Address, Fault, FromMailboxes, RemoteTraceback, ToMailboxes, Unopened, unknown
from mpirun_kit.farm.wire.sent_mail import Letters
from mpirun_kit.units import counted

_GONE = -3, 0  # the address of a sender that ran in an earlier run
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
