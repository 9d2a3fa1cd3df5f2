"""Random graphs of files, folders, waits and children, through random histories, on the real coordinator."""

import contextlib
import os
import pickle
import random
import tempfile
import time
import zlib
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.in_memory import Cluster, Fate
from support.simulated_disk import SimulatedDisk

from mpirun_kit.farm.files.waits import Awaited
from mpirun_kit.farm.state.fingerprint import CODE, Basis
from mpirun_kit.farm.state.journal import Journal
from mpirun_kit.farm.state.records import Add
from mpirun_kit.farm.tasks import context
from mpirun_kit.farm.tasks.actions import Look
from mpirun_kit.farm.tasks.tasks import NodeSize, Task, TaskSpec
from mpirun_kit.farm.wire.messages import CALL, WAIT, Fault, Options

SOURCES = ("forcing", "static/terrain", "static/soil")
NAMED = (*SOURCES, "static")


class Step(NamedTuple):
    """A task of the script. ``reads`` chooses among the sources and what earlier steps make."""

    reads: list
    makes_folder: bool
    has_child: bool
    has_hour: bool  # it writes a file that it does not declare, for which a post waits
    seconds: float


class Work(NamedTuple):
    """A step, its child or its post. ``code`` is the number of the step whose code it has."""

    code: int
    inputs: tuple
    output: str
    files: tuple
    hour: str = ""
    unnamed: tuple = ()


def works_of(steps):
    works, readable = {}, list(NAMED)
    for number, step in enumerate(steps):
        inputs = tuple(dict.fromkeys(readable[choice % len(readable)] for choice in step.reads))
        output = f"com/{number}"
        files = (f"{output}/a", f"{output}/b") if step.makes_folder else (output,)
        hour = f"hour{number}" if step.has_hour else ""
        works[f"step{number}"] = Work(number, inputs, output, files, hour)
        readable += dict.fromkeys([output, *files])
        if step.has_child:
            works[f"child{number}"] = Work(number, (files[0],), f"low{number}", (f"low{number}",))
        if step.has_hour:
            works[f"post{number}"] = Work(number, (), f"post/{number}", (f"post/{number}",), unnamed=(hour,))
            readable += [f"post/{number}"]
    return works


def product(name, work, disk, versions):
    read = [disk.read(path) for path in (*work.inputs, *work.unnamed)]
    return f"{name} {zlib.crc32(repr((versions[work.code], read)).encode())}"


def fresh_products(works, disk, versions):
    fresh = SimulatedDisk()
    for name in SOURCES:
        fresh.write(name, disk.read(name)[0], 0)
    for name, work in works.items():
        text = product(name, work, fresh, versions)
        for path in filter(None, (*work.files, work.hour)):
            fresh.write(path, text, 0)
    return {path: text for path, (text, _) in fresh.files.items()}


class Killed(Exception):
    pass


class MortalJournal(Journal):
    """The farm is killed when so many more records have reached the file."""

    records_left = float("inf")

    def flush(self):
        lines = bytes(self._journal.buffer).splitlines(keepends=True)
        is_last = len(lines) > self.records_left
        if is_last:
            self._journal.buffer[:] = b"".join(lines[: self.records_left])
        self.records_left -= len(lines)
        super().flush()
        if is_last:
            raise Killed


class Run(Cluster):
    """One run of the script. The first attempt at each name in ``failing`` dies half way."""

    def __init__(self, steps, disk, versions, journal, now, failing):
        super().__init__([NodeSize(2), NodeSize(1)], journal, random.Random(0))
        self.now, self._events = now, []
        self.later(0.2, self._tick)
        self.steps, self.works, self.disk, self.versions = steps, works_of(steps), disk, versions
        self.failing, self.ran, self.looks, self.texts = set(failing), [], {}, {}
        for number, step in enumerate(steps):
            model = self._add(f"step{number}")
            if step.has_hour:
                path, key = os.path.abspath(f"hour{number}"), f"wait{number}"
                wait = Task(TaskSpec(WAIT, Options()), Awaited(path, path, path), key, key, record=Add(0, key))
                self.tell(self.coordinator.add, wait, until=model)
                self._add(f"post{number}", [wait])
        self.tell(self.coordinator.finish)

    def _add(self, name, after=()):
        work = self.works[name]
        inputs, outputs = tuple(map(os.path.abspath, work.inputs)), (os.path.abspath(work.output),)
        spec = TaskSpec(CALL, Options(inputs=inputs, outputs=outputs, retries=1))
        basis = Basis({CODE: (str(self.versions[work.code]),)})
        task = Task(spec, (b"", pickle.dumps(((name,), {}))), name, name, basis=basis)
        self.tell(self.coordinator.add, task, after)
        return task

    def begin(self, job):
        job.name = name = pickle.loads(job.payload[2])[0][0]
        work, step = self.works[name], self.steps[self.works[name].code]
        self.ran.append(name)
        self.texts[name] = product(name, work, self.disk, self.versions)
        self.disk.write(work.files[0], "half", self.now)
        if work.hour:
            self.disk.write(work.hour, "half", self.now)
            self.disk.open.add(os.path.abspath(work.hour))
            self.later(step.seconds / 2, self._close_hour, job, work.hour)
        if name in self.failing:
            self.failing.remove(name)
            return Fate(step.seconds / 4, Fault("exit", "failed", 1))
        return Fate(step.seconds, children=self._children(work.code) if name[0] == "s" and step.has_child else None)

    def _close_hour(self, job, hour):
        if job.attempt in self.agents[job.node].running:
            self.disk.write(hour, self.texts[job.name], self.now)
            self.disk.open.discard(os.path.abspath(hour))

    def _children(self, number):
        worker, child = context.WorkerContext([(2, 0, None)], print, None), self.works[f"child{number}"]
        worker.begin("parent")
        worker.current.options(inputs=child.inputs, outputs=child.output, retries=1).add_child(abs, f"child{number}")
        return worker.end(None)[1]

    def ended(self, job, succeeded):
        work = self.works[job.name]
        self.disk.open.discard(os.path.abspath(work.hour))
        for path in work.files if succeeded else ():
            self.disk.write(path, self.texts[job.name], self.now)

    def being_written(self, paths):
        return [path for path in paths if path in self.disk.open]

    def run(self, request):
        if not isinstance(request, Look):
            return super().run(request)
        self.looks[request.ticket] = request
        self.later(0.001, self._look, request)

    def _look(self, request):
        if self.looks[request.ticket] is request:
            if (seen := self.disk.look(request, self.now)) is None:
                self.later(0.05, self._look, request)
            else:
                self.tell(self.coordinator.files.procedures.answer, request.ticket, seen)

    def play(self):
        """Return whether it would exit with 0."""
        limit = self.now + 600
        try:
            while not self.coordinator.over:
                assert self.now < limit, "it never ended"
                self.turn()
                self.advance(0)
            self.coordinator.handle(self.coordinator.shut_down)
            self.driver.announce()
            self.driver._journal.flush()
        except Killed:
            for agent, payload in self._sent:  # what had left for the agents still starts
                agent.receive(payload)
            self.disk.open.clear()
            return False
        outcome = self.coordinator.outcome()
        assert (outcome.error, outcome.failures, outcome.others) == (None, [], [])
        return True


class Case:
    """A script, its files and its state folder."""

    def __init__(self, steps, folder):
        self.steps, self.works, self.folder = steps, works_of(steps), folder
        self.disk, self.versions, self.now = SimulatedDisk(), [0] * len(steps), time.time()
        for name in SOURCES:
            self.disk.write(name, "0", self.now)

    def run(self, records=float("inf"), failing=()):
        """The names that ran, or None if it was killed."""
        with contextlib.closing(MortalJournal(self.folder)) as journal:
            journal.records_left = records
            run = Run(self.steps, self.disk, self.versions, journal, self.now + 10, failing)
            is_whole = run.play()
        self.now = run.now + 10
        return run.ran if is_whole else None

    def run_and_check(self, records=float("inf"), failing=()):
        if self.run(records, failing) is not None:
            products = {path: text for path, (text, _) in self.disk.files.items()}
            assert products == fresh_products(self.works, self.disk, self.versions)
            assert self.run() == []

    def apply(self, change, choice, value):
        name, work = list(self.works.items())[choice % len(self.works)]
        if change == "edit a source":
            self.disk.write(SOURCES[choice % len(SOURCES)], str(value % 3), self.now)
        elif change == "edit code":
            self.versions[work.code] = value % 3
        elif change == "delete a product":
            self.disk.remove(work.files[value % len(work.files)])
        elif change == "spoil a product":
            self.disk.write(work.files[value % len(work.files)], "spoilt", self.now)
        elif change == "kill":
            self.run_and_check(records=value)
        else:
            self.run_and_check(failing=[name] if change == "retry" else [])


CHOICE = st.integers(0, 40)
FLAG = st.booleans()
STEPS = st.lists(
    st.builds(Step, st.lists(CHOICE, max_size=3), FLAG, FLAG, FLAG, st.sampled_from([0.01, 0.5, 3])),
    min_size=1,
    max_size=6,
)
CHANGES = ("edit a source", "edit code", "delete a product", "spoil a product", "kill", "kill", "retry", "resume")
HISTORY = st.lists(st.tuples(st.sampled_from(CHANGES), CHOICE, CHOICE), max_size=12)
EXAMPLES = int(os.environ.get("MPIRUN_KIT_TEST_EXAMPLES", 100))
FRESH = pytest.mark.skipif(not os.environ.get("MPIRUN_KIT_TEST_FRESH_SEED"), reason="set MPIRUN_KIT_TEST_FRESH_SEED=1")


@pytest.mark.parametrize("is_seeded", [True, pytest.param(False, marks=(FRESH, pytest.mark.slow))])
def test_a_run_that_succeeds_has_the_products_of_a_fresh_one_and_the_next_repeats_nothing(is_seeded):
    @settings(max_examples=EXAMPLES, derandomize=is_seeded, print_blob=True)
    @given(STEPS, HISTORY)
    def check(steps, history):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            case = Case(steps, folder)
            for change in (*history, ("resume", 0, 0)):
                case.apply(*change)

    check()
