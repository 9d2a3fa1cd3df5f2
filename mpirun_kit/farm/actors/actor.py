"""Long-lived objects with a mailbox."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from mpirun_kit.farm.tasks.context import current, this_worker

if TYPE_CHECKING:
    from concurrent.futures import Future

    from mpirun_kit.farm.actors.mail import MailClient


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
