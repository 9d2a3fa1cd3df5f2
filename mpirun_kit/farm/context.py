"""What a running task or actor can see and do."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mpirun_kit.errors import FarmError, InvalidRunArgument
from mpirun_kit.farm import packing, requests
from mpirun_kit.farm.protocol import Fault

if TYPE_CHECKING:
    from concurrent.futures import Future

    from mpirun_kit.farm.post import Post

_current: list[Current] = []


class Child(packing.Handle):
    """A task that this one added. Give it to a later one as an argument or in ``after=``, or return it."""

    def __init__(self, family: list[tuple[Any, ...]], follows: bool) -> None:
        self._family, self._number, self._follows = family, len(family), follows


class Current:
    """``shared`` is the farm's shared data, ``local`` what ``setup`` returned here, and ``name`` the task's name."""

    def __init__(self, sizes: list[tuple[int, int]], log: Callable[[str], None], post: Callable[[], Post]) -> None:
        self.shared: Any = None
        self.local: Any = None
        self.name = ""
        self._sizes, self._log, self._post = sizes, log, post
        self._family: list[tuple[Any, ...]] | None = None

    def log(self, text: object) -> None:
        """Write a line to the caller's standard error and to the journal."""
        self._log(str(text))

    def send(self, actor: str, message: Any) -> None:
        """Send a message to an actor. It waits while the actor's mailbox is full."""
        self._post().send(actor, message, self.name)

    def ask(self, actor: str, message: Any) -> Future[Any]:
        """Send a message, and return a Future of what the actor's ``handle`` returns."""
        return self._post().ask(actor, message, self.name)

    def add_child(self, work: Any, /, *args: Any, **options: Any) -> Child:
        """Add a task that starts once this one has succeeded. It takes the options of ``Farm.add``."""
        return self._add(work, args, options, follows=False)

    def add_follow_on(self, work: Any, /, *args: Any, **options: Any) -> Child:
        """Add a task that starts after all this one's children, and everything that they added."""
        return self._add(work, args, options, follows=True)

    def _add(self, work: Any, args: tuple[Any, ...], options: dict[str, Any], follows: bool) -> Child:
        if (family := self._family) is None:
            raise FarmError("Only a task from add() or submit() can add tasks; map() items, setup and actors cannot.")
        key = requests.own_key(options.pop("key", None))
        if key is not None and any(entry[7] == key for entry in family):
            raise InvalidRunArgument(f"This task has already added one with key={key!r}. Keys must differ.")
        request = requests.make(work, args, self._sizes, **options)
        numbers = []
        for handle in (*request.inputs, *request.after):
            if not isinstance(handle, Child) or handle._family is not family:
                raise InvalidRunArgument("A new task can depend only on those that the same task added before it.")
            if handle._follows and not follows:
                raise InvalidRunArgument("A child cannot wait for a follow-on, since follow-ons wait for all children.")
            numbers.append(handle._number)
        child, refused = Child(family, follows), isinstance(request.payload, Fault)
        # The journal stores this, so it is made of plain values.
        payload = tuple(request.payload) if refused else request.payload
        links = numbers, len(request.inputs), follows
        kind = "refused" if refused else request.kind
        family.append((kind, request.name, payload, request.options._asdict(), *links, key))
        return child


def current() -> Current:
    """The task or actor that is running in this process."""
    if not _current:
        raise FarmError("current() works only inside a farm's task or actor. Run the function with Farm.add or map.")
    return _current[0]
