"""Tasks that name files: their order, and whether they must run again. Blocking requests do the looking."""

import os.path
from collections.abc import Sequence

from mpirun_kit.farm.core.actions import Actions, Look, Size
from mpirun_kit.farm.core.graph import waits_for
from mpirun_kit.farm.core.lookups import Lookups, Seen
from mpirun_kit.farm.core.results import Results
from mpirun_kit.farm.core.shapes import Shape
from mpirun_kit.farm.core.tasks import CHECKING, WAITING, Place, Task, TaskSpec
from mpirun_kit.farm.core.waits import Waits
from mpirun_kit.farm.resume.earlier_runs import Stored
from mpirun_kit.farm.state import records
from mpirun_kit.farm.wire.blobs import Packed
from mpirun_kit.farm.wire.messages import WAIT, Fault
from mpirun_kit.units import brief

_LATE_PRODUCER = 0.3  # seconds that a task waits for the script to add the one that makes its input


class Files:
    """``lag`` is how many seconds a file that another node made may take to show."""

    def __init__(self, actions: Actions, results: Results, lag: float, home: str) -> None:
        self._actions, self._results, self._lag = actions, results, lag
        self._producers: dict[str, Task] = {}
        self._readers: dict[str, list[Task]] = {}  # of files that no task is known to make
        self._gates: dict[Task, float] = {}
        self._old_outputs: dict[Task, Seen] = {}
        self._verifying: set[Task] = set()
        self._lookups = Lookups(actions, home)
        self._waits = Waits(actions, results, self._lookups, self._verifying, lag)
        self._shown = self._lookups.shown

    def add(self, task: Task, after: Sequence[Task], until: Task | None) -> None:
        self._expect(task, until)
        self._results.add(task, [*after, *self._producers_of(task)])
        self._register(task)

    def advance(self) -> None:
        while True:
            if (child := self._results.next_child_with_files()) is not None:
                self._register(child, is_child=True)
            elif (task := self._results.next_unprepared()) is not None:
                self._prepare(task)
            else:
                return

    def tick(self) -> None:
        self._waits.tick()

    def looked(self, ticket: int, seen: Seen) -> None:
        self._lookups.answered(ticket, seen)

    def call_off(self, task: Task) -> None:
        self._lookups.call_off(task)

    def is_verifying(self, task: Task) -> bool:
        return task in self._verifying

    @property
    def is_busy(self) -> bool:
        return bool(self._verifying)

    def _producer_of(self, path: str) -> Task | None:
        """Of the file, or of a folder that it is in."""
        while path not in self._producers and (folder := os.path.dirname(path)) != path:
            path = folder
        return self._producers.get(path)

    def _producers_of(self, task: Task) -> list[Task]:
        return [producer for producer in dict.fromkeys(map(self._producer_of, task.spec.options.inputs)) if producer]

    def _expect(self, task: Task, until: Task | None) -> None:
        """A wait lasts until its file's producer ends, unless it names another task."""
        if task.spec.kind == WAIT and task.payload is not None:
            if until := until or self._producers.get(task.payload.path):
                self._waits.expect(task, until)
        elif not all(map(self._producer_of, task.spec.options.inputs)):
            self._gates[task] = self._actions.now + _LATE_PRODUCER

    def _register(self, task: Task, is_child: bool = False) -> None:
        """After a task is added. It may be the producer that earlier tasks did not know of."""
        options = task.spec.options
        for path in options.outputs:
            if (other := self._producers.setdefault(path, task)) is not task and task.state in (WAITING, CHECKING):
                fault = Fault("refused", f"was refused: {other} makes {self._shown(path)} too. Give a file one maker")
                self._results.fail(task, Place(self._actions.now), fault)
                return
            for reader in self._readers.pop(path, ()):
                self._order(reader, task, path)
        for path in options.inputs:
            if path not in self._producers:
                self._readers.setdefault(path, []).append(task)
            if is_child and (producer := self._producer_of(path)):
                self._order(task, producer, path)

    def _order(self, reader: Task, producer: Task, path: str) -> None:
        if producer.settled and producer.ok:
            reader.stamp = max(reader.stamp, producer.stamp)
            return
        if waits_for(producer, reader):
            return
        if reader.state == CHECKING and reader.links is not None and reader.links.files is not None:
            started = True
        else:
            started = reader.state not in (WAITING, CHECKING)
        if started:
            message = f"makes {self._shown(path)}, but {reader}, which reads it, did not wait. Add the maker first"
            self._results.note("warning", producer, message)
            return
        if reader.state == CHECKING:
            self._lookups.call_off(reader)
            reader.move(WAITING)
        self._results.wait_also_for(reader, producer)

    def _prepare(self, task: Task) -> None:
        """The graph has let a task go that needs a blocking request before it can be reused or run."""
        if task.state != CHECKING or self._lookups.under_way(task):
            return
        options, now = task.spec.options, self._actions.now
        if task.spec.kind == WAIT and task.payload is None:
            self._pass_barrier(task)
        elif task.spec.kind == WAIT:
            self._waits.begin(task)
        elif not options.inputs and not options.outputs:
            self._decide(task, {})
        else:
            awaited = {} if options.always else dict.fromkeys(set(options.inputs) - set(options.outputs))
            paths, listener = (*options.inputs, *options.outputs), self._gates.pop(task, 0)
            request = Look(self._lookups.ticket(task), paths, awaited, not_before=listener, give_up=now + self._lag)
            self._lookups.look(task, request, lambda seen: self._decide(task, seen))

    def _pass_barrier(self, task: Task) -> None:
        stored = self._results.past.finished.get(task.key)
        if stored is not None and stored.position < task.stamp:
            advice = "those after it that an earlier run finished do not. If they should, use 'mpirun-kit forget'"
            self._results.note("warning", task, f"follows a line that ran again, but {advice}")
        if not self._results.reuse(task):
            self._results.succeed(task, Place(self._actions.now), None, None)
        task.stamp = 0

    def _decide(self, task: Task, seen: Seen) -> None:
        options, results = task.spec.options, self._results
        missing = [path for path in options.inputs if path not in seen and path not in options.outputs]
        if missing and not options.always:
            message = f"lacks its input {self._shown(missing[0])}, and no task has made it. Check the path"
            results.fail(task, Place(self._actions.now), Fault("refused", message))
            return
        stamps = task.linked().files = self._lookups.stamps(options.inputs, seen)
        objections = [f"its output {self._shown(path)} is missing" for path in options.outputs if path not in seen]
        if (stored := results.past.finished.get(task.key)) is not None:
            names = map(self._shown, options.inputs)
            objections += [f"its input {name} changed" for name in names if self._changed(name, stamps, stored)]
        if results.reuse(task, objections[0] if objections else ""):
            return
        if options.outputs:
            self._old_outputs[task] = {path: seen[path] for path in options.outputs if path in seen}
        if task.spec.shape is None:
            self._actions.requests.append(Size(task))
        else:
            results.run(task)

    def _changed(self, name: str, stamps: records.Stamps, stored: Stored) -> bool:
        """What a later task has done to the file in place is no change, or each run would do that again."""
        if stamps.get(name) == (stored.inputs or {}).get(name):
            return False
        later = self._results.past.rewritten.get(name)
        return later is None or later.position < stored.position or (later.inputs or {}).get(name) != stamps.get(name)

    def sized(self, task: Task, shape: Shape | Fault) -> None:
        if task.state != CHECKING:
            return
        if isinstance(shape, Fault):
            self._results.fail(task, Place(self._actions.now), shape)
        else:
            task.spec = TaskSpec(task.spec.kind, task.spec.options, shape)
            self._results.run(task)

    def verify(self, task: Task, place: Place, value: Packed | None, children: Packed | None) -> None:
        """An attempt has succeeded, which counts only if it made its outputs. A folder need only exist."""
        options, old = task.spec.options, self._old_outputs[task]
        kept = {path for path in old if old[path].changed < 0 or path in options.inputs}
        awaited = {path: None if path in kept else old.get(path) for path in options.outputs}

        def judge(seen: Seen) -> None:
            self._verifying.discard(task)
            if unmade := [path for path, before in awaited.items() if path not in seen or seen[path] == before]:
                names = brief(", ".join(map(self._shown, unmade)))
                left = ", of which only an older version is there" if unmade[0] in seen else ""
                fault = Fault("unmade", f"ended well, but did not make its output {names}{left}")
                self._results.retry_or_fail(task, place, fault)
                return
            del self._old_outputs[task]
            rewritten = self._lookups.stamps((path for path in options.inputs if path in awaited), seen)
            task.linked().files = {**(task.linked().files or {}), **rewritten}
            self._results.succeed(task, place, value, children, tuple(rewritten))

        task.move(CHECKING)
        self._verifying.add(task)
        give_up = self._actions.now + self._lag
        self._lookups.look(
            task, Look(self._lookups.ticket(task), options.outputs, dict(awaited), give_up=give_up), judge
        )
