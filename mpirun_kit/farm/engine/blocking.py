"""Does what the coordinator needs done and must not wait for, apart from what concerns its agents."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from mpirun_kit.errors import FarmError, MpirunKitError
from mpirun_kit.farm.core.coordinator import Coordinator
from mpirun_kit.farm.engine.farm_nodes import FarmNodes
from mpirun_kit.farm.functions import pickles
from mpirun_kit.farm.observing.states import Contents, Places
from mpirun_kit.farm.resume.words import Words
from mpirun_kit.farm.state.disk import Disk
from mpirun_kit.farm.state.leftovers import set_aside
from mpirun_kit.farm.state.records import Data
from mpirun_kit.farm.tasks.actions import HERE, Examine, LoadInputs, Look, SetAside, Size
from mpirun_kit.farm.tasks.shapes import Shape
from mpirun_kit.farm.tasks.tasks import OnDisk
from mpirun_kit.farm.wire import blobs
from mpirun_kit.farm.wire.messages import Fault, FromAgent, Inputs, Result, Settings, ToAgent
from mpirun_kit.farm.wire.serial_executor import SerialExecutor

if TYPE_CHECKING:
    from mpirun_kit.farm.engine.mpi_tasks import MpiTasks
    from mpirun_kit.farm.files.poller import FilePoller
    from mpirun_kit.farm.upgrade.step import Upgrade


class BlockingRequests:
    """Does the coordinator's blocking requests on threads of their own.

    Each answer goes back to the coordinator by ``post``. Threads start when they are first needed.
    """

    def __init__(
        self,
        resources: FarmNodes,
        settings: Settings,
        coordinator: Coordinator,
        post: Callable[..., object],
        words: Callable[[], Words],
        upgrade: Upgrade | None,
    ) -> None:
        self._resources = resources
        self._journal = coordinator.actions.journal
        self._state = self._journal.folder if coordinator.actions.is_recorded else None
        self._settings = settings
        self._coordinator, self._post = coordinator, post
        self._words = words
        self._upgrade = upgrade
        assert settings.observing is not None
        self._places, self._contents = Places(*settings.observing.places), Contents()
        self._disk: Disk | None = None
        self._examining = SerialExecutor("fingerprints")
        self._planning = SerialExecutor("planning")
        self._loading = SerialExecutor("inputs")
        self._looks: FilePoller | None = None
        self._mpi_tasks: MpiTasks | None = None

    def run(self, request: Size | LoadInputs | Examine | SetAside | Look) -> None:
        if isinstance(request, Look):
            self._look(request)
        elif isinstance(request, Examine):
            self._examining.put(functools.partial(self._examine, request))
        elif isinstance(request, SetAside):
            self._examining.put(functools.partial(self._set_aside, request))
        elif isinstance(request, Size):
            self._planning.put(functools.partial(self._size, request))
        else:
            self._loading.put(functools.partial(self._load, request))

    def launch(self, messages: list[ToAgent]) -> None:
        """Pass on messages about MPI tasks."""
        if self._mpi_tasks is None:
            from mpirun_kit.farm.engine.mpi_tasks import MpiTasks

            self._mpi_tasks = MpiTasks(self._resources, self._state, self._settings, self._report)
        self._mpi_tasks.receive(messages)

    def _report(self, message: FromAgent) -> None:
        self._post(self._coordinator.receive, HERE, [message])

    def _look(self, look: Look) -> None:
        if self._looks is None:
            from mpirun_kit.farm.files.poller import FilePoller

            answer = functools.partial(self._post, self._coordinator.files.procedures.answer)
            self._looks = FilePoller(answer, self._state)
        self._looks.ask(look)

    def _examine(self, request: Examine) -> None:
        try:
            words, past = self._words(), self._journal.past
            if request.is_anew or self._disk is None:
                self._disk = Disk(past.files, self._places, self._contents)
                words.look_anew()
            self._disk.look(request.traces)
            for task, _ in request.commands:
                task.basis = words.basis(task)
            if self._upgrade is not None:
                self._upgrade.commands(request.commands, words)
            self._post(self._coordinator.results.examined, list(map(self._try, request.values)), self._disk)
        except Exception as error:
            self._post(self._coordinator.stop, FarmError(f"The farm cannot examine its tasks' files: {error!r}"))

    def _set_aside(self, request: SetAside) -> None:
        self._post(self._coordinator.results.were_set_aside, request.task, list(set_aside(request.files, self._places)))

    def _try(self, value: Data) -> str:
        try:
            return pickles.why_unreadable(self._journal.fetch(value))
        except ValueError as error:
            return str(error)

    def _size(self, request: Size) -> None:
        from mpirun_kit.farm.engine.mpi_tasks import shape_of

        shape: Shape | Fault
        try:
            shape = shape_of(request.task.payload, request.task.spec.options, self._resources)
        except MpirunKitError as error:
            shape = pickles.fault_of(error)._replace(message=f"was refused: {error}")
        except BaseException as error:
            shape = pickles.fault_of(error, "could not be planned")
        self._post(self._coordinator.files.procedures.answer, request.ticket, shape)

    def _load(self, request: LoadInputs) -> None:
        inputs: Inputs | Fault
        try:
            inputs = [(name, self._for_worker(value)) for name, value in request.inputs]
        except BaseException as error:
            inputs = pickles.fault_of(error, "has another task's result as an argument, which cannot be unpickled")
        self._post(self._coordinator.results.inputs_loaded, request.task, inputs)

    def _for_worker(self, value: Result | OnDisk) -> Result:
        """Load a result. Its class must become that of this run's script, which is the one that the function knows."""
        if isinstance(value, OnDisk):
            value = self._journal.fetch(value.data)
        if isinstance(value, Fault) or not pickles.names_script_class(value):
            return value
        return pickles.pack_argument(blobs.loads(value))

    def close(self) -> None:
        for helper in (self._planning, self._loading, self._examining, self._looks, self._mpi_tasks):
            if helper is not None:
                helper.close()
