"""A process that runs batches of calls, or one actor. All users' code runs here.

Each item of a map is pickled alone, so that a crash repeats no other. Each enters its directory anew, since a library
may have left it.
"""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import logging
import marshal
import numbers
import os
import pickle
import signal
import subprocess
import sys
import termios
import threading
import time
import traceback
from collections.abc import Callable
from resource import RUSAGE_CHILDREN, RUSAGE_SELF, getrusage
from types import FrameType
from typing import TYPE_CHECKING, Any

from mpirun_kit.errors import FarmError
from mpirun_kit.farm.functions import pickles, script_modules
from mpirun_kit.farm.functions.digests import ATOMS
from mpirun_kit.farm.tasks import context
from mpirun_kit.farm.wire.attachments import SentMail
from mpirun_kit.farm.wire.blobs import LARGE, Packed, loads
from mpirun_kit.farm.wire.frames import BlockingChannel
from mpirun_kit.farm.wire.messages import (
    NO_USAGE,
    CallReport,
    Delivery,
    Fault,
    FromWorker,
    Inputs,
    ModuleValues,
    Result,
    ToWorker,
    Usage,
    WorkerSettings,
)
from mpirun_kit.farm.worker import shared_buffer
from mpirun_kit.observer import library
from mpirun_kit.process import descriptors, proc_table

if TYPE_CHECKING:
    from mpirun_kit.farm.actors import MailClient
    from mpirun_kit.farm.worker.marks import Marks

# These kill their program at any exception, once it has been started.
_RUNS_A_PROGRAM = (subprocess.run.__code__, subprocess.call.__code__)
_STARTS_A_PROGRAM = subprocess.Popen.__init__.__code__
_TICK = 0.5  # seconds between looks for processes that may be saving their state
# signal.getsignal makes an enum of its answer, which would cost a tenth of a small item of a map.
handler_of = vars(signal)["_signal"].getsignal

_SLACK = 8 << 10  # kB that a task may inherit of an earlier one's peak

_JOBS, _MAIL, _BUFFER = 3, 4, 5
_NO_BYTES = bytes(4)  # as FIONREAD counts them
_ARRIVING, _LEAVING = "could not be unpickled on its node", "returned a result that cannot be pickled"
_NUMBERS = frozenset({type(None), bool, int, float})


class ToldToStop(BaseException):
    """Raised in a task at SIGTERM, so that its ``finally`` blocks run."""


class Stopping:
    """Turns SIGTERM into an exception in the task, and then into the worker's death.

    A task may set its own handler, to save its state and return. So each signal is written to a pipe too.
    """

    def __init__(self) -> None:
        self.is_told = False
        self.own_handler = self._usual_handler = self._unwind
        self._signals, sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(sink, warn_on_full_buffer=False)
        signal.signal(signal.SIGTERM, self.own_handler)
        os.register_at_fork(after_in_child=self._after_fork)

    def keep_handler(self) -> None:
        """Make the present handler, which ``setup`` may have set, that of every task."""
        self._usual_handler = handler_of(signal.SIGTERM) or self.own_handler

    def _after_fork(self) -> None:
        signal.set_wakeup_fd(-1)
        if handler_of(signal.SIGTERM) is self.own_handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _unwind(self, _: int, frame: FrameType | None) -> None:
        """Raise ToldToStop, now or as ``subprocess.run`` returns.

        Its program has had the signal too, and may be saving its state. Its pipes are still read meanwhile.
        """
        if self.is_told:  # a scheduler and the agent may each send it, and the second must not cut a finally short
            return
        self.is_told = True
        if (waiting := _frame_that_waits(frame)) is None:
            raise ToldToStop
        _raise_after(waiting)

    def die_if_told(self) -> None:
        """End the process if SIGTERM has come, and else restore its handler. Call it after each task."""
        with contextlib.suppress(BlockingIOError):
            self.is_told |= signal.SIGTERM in os.read(self._signals, 1 << 16)
        if self.is_told:
            with contextlib.suppress(Exception):
                sys.stdout.flush()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)
        if handler_of(signal.SIGTERM) is not self._usual_handler:
            signal.signal(signal.SIGTERM, self._usual_handler)


def _raise_after(waiting: FrameType) -> None:
    """Raise ToldToStop as this frame returns, or once only a daemon, which has had no signal, keeps it waiting."""

    def stop() -> None:
        sys.setprofile(None)
        signal.setitimer(signal.ITIMER_REAL, 0)
        raise ToldToStop

    def at_event(current: FrameType, event: str, _: object) -> None:
        if (current is waiting and event == "return") or current.f_code is _STARTS_A_PROGRAM:
            stop()

    def at_tick(*_: object) -> None:
        others = (each for each in proc_table.living().values() if each.pid != os.getpid())
        if sys.getprofile() is at_event and not any(os.getpid() in (each.parent, each.group) for each in others):
            stop()

    signal.signal(signal.SIGALRM, at_tick)
    signal.setitimer(signal.ITIMER_REAL, _TICK, _TICK)
    sys.setprofile(at_event)


def _frame_that_waits(innermost: FrameType | None) -> FrameType | None:
    """That of ``subprocess.run`` or its like, unless its program is only being started, and may have no signal."""
    for frame, _ in traceback.walk_stack(innermost):
        if frame.f_code is _STARTS_A_PROGRAM:
            break
        if frame.f_code in _RUNS_A_PROGRAM:
            return frame
    return None


class UsageMeter:
    """Measures each task's peak memory and CPU time."""

    def __init__(self) -> None:
        self._cpu = 0.0
        self._floor = 0  # kB
        self._children_faults = 0
        self.read()

    def read(self) -> Usage:
        """What has been used since the last reading."""
        own = getrusage(RUSAGE_SELF)
        children = getrusage(RUSAGE_CHILDREN)
        before, self._cpu = self._cpu, own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
        peak = own.ru_maxrss
        if peak > self._floor + _SLACK:
            with contextlib.suppress(OSError), open("/proc/self/clear_refs", "w") as file:
                file.write("5")  # the peak starts again from what is in use now
            self._floor = min(self._floor or peak, getrusage(RUSAGE_SELF).ru_maxrss)
        if children.ru_minflt > self._children_faults:  # it ran some, and the kernel keeps only the largest ever
            self._children_faults = children.ru_minflt
            peak += children.ru_maxrss
        return peak * 1024, round(self._cpu - before, 3)


class _Forwarder(logging.Handler):
    """The handler that sends records of ``logging`` to the caller."""

    def __init__(self, tell: Callable[[FromWorker], object]) -> None:
        super().__init__()
        self._tell, self._pid = tell, os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if os.getpid() != self._pid:  # a task's fork has no way to the caller but its output
                print(self.format(record), file=sys.stderr)
                return
            self.format(record)  # which fills in its message and the text of its exception
            fields = {name: _plain(value) for name, value in vars(record).items()}
            fields.update(msg=record.message, args=None, exc_info=None)
            self._tell(("record", fields, _handled_here(record.name)))
        except Exception:
            self.handleError(record)


def _plain(value: object) -> object:
    """A value that any process can unpickle. A number stays one, so that ``%(error).2f`` works for numpy's too."""
    if type(value) in ATOMS:
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else str(value)


def _handled_here(name: str) -> list[str]:
    """The loggers that an imported module has given handlers, in this process as in the caller's."""
    logger, names = logging.getLogger(name), []
    while logger.parent is not None:
        names += [logger.name] * bool(logger.handlers)
        logger = logger.parent
    return names


def forward(levels: dict[str, int], tell: Callable[[FromWorker], object]) -> None:
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    logging.getLogger().addHandler(_Forwarder(tell))


class WorkerProcess:
    """The main loop of a worker."""

    def __init__(self, stopping: Stopping) -> None:
        self._channel = BlockingChannel(_JOBS)
        self._buffer = shared_buffer.SharedBuffer(_BUFFER)
        os.close(_BUFFER)
        self._sending = threading.RLock()
        self._post: MailClient | None = None
        self._functions = script_modules.Functions()
        self._modules = script_modules.modules
        self._values: ModuleValues = ()  # that its modules have yet to be given
        self._keeps_mail = False
        self._sent: SentMail | None = None  # by the task that is running
        self._stopping = stopping
        self._marks: Marks | None = None
        self._kept_functions = 0  # when the marks last heard of one
        self._context = context.WorkerContext([], self._log, self.post)
        self._context.stop_time = lambda: self._buffer.stop_at[0]
        self._meter = UsageMeter()
        self._has_spoken = False  # to its agent, since the batch began
        self._pipes = [descriptors.private(os.dup(stream)) for stream in (1, 2)]  # a task may redirect those
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._context.is_forked = True

    def _tell(self, message: FromWorker) -> None:
        if self._context.is_forked:
            os._exit(0)
        with self._sending:
            self._has_spoken = True
            self._channel.send([message])

    def _log(self, text: str) -> None:
        if self._context.is_forked:
            print(text, file=sys.stderr)
        else:
            self._tell(("log", text))

    def _settle(self) -> bool:
        """Send what the task left in buffers, so that it arrives before the result."""
        for stream in (sys.stdout, sys.stderr):
            try:  # noqa: SIM105 - suppress() would cost a fifth of a small task
                stream.flush()
            except Exception:
                pass
        if self._post is not None:
            self._post.flush()
        return self._post is not None

    def post(self) -> MailClient:
        if self._context.is_forked:
            raise FarmError(f"Actors cannot be reached {context.IN_A_FORK}")
        with self._sending:
            if self._post is None:
                from mpirun_kit.farm.actors import MailClient
                from mpirun_kit.farm.wire.serial_executor import SerialExecutor

                channel = BlockingChannel(_MAIL)
                self._post = MailClient(channel.send, lambda step: step(), SerialExecutor("callbacks"), self._note_sent)
                threading.Thread(target=self._listen, args=(channel, self._post), daemon=True).start()
            return self._post

    def _note_sent(self, actor: str, letter: Packed, is_answered: bool) -> None:
        if self._keeps_mail:
            self._sent = self._sent or SentMail()
            self._sent.add(actor, letter, is_answered)

    def _with_mail(self, result: Result) -> Result:
        sent, self._sent = self._sent, None
        return result if sent is None or isinstance(result, Fault) else sent.attached_to(result)

    def _listen(self, channel: BlockingChannel, post: MailClient) -> None:
        while (messages := channel.receive()) is not None:
            for message in messages:
                post.receive(message)
        os._exit(1)  # the agent has gone

    def serve(self) -> None:
        [(_, settings, is_actor, self._modules.sources)] = self._channel.receive() or sys.exit(1)
        try:
            teardown = self._set_up(settings, is_actor)
        except BaseException as error:
            self._stopping.die_if_told()
            self._settle()
            self._tell(("fatal", pickles.fault_of(error)))
            return
        del settings
        self._settle()
        self._tell(("ready",))
        self._meter.read()
        while (messages := self._channel.receive()) and messages[0][0] != "finish":
            self._tell(self._run(messages.pop()))
            if is_actor:
                return
        try:
            if teardown and messages is not None:
                self._context.current.name = "teardown"
                teardown(self._context.current.local)
        except BaseException as error:
            self._stopping.die_if_told()
            self._tell(("teardown", pickles.fault_of(error)))
        self._settle()

    def _set_up(self, settings: WorkerSettings, is_actor: bool) -> Any:
        """Take on the script's settings and run its ``setup``. Return its teardown."""
        sys.path[:] = settings.path
        sys.argv[:] = settings.argv
        time.tzset()
        sys.meta_path.insert(0, self._modules)
        if not is_actor and (setting := os.environb.get(library.FILES.encode())):
            from mpirun_kit.farm.worker.marks import Marks

            self._marks = Marks(setting, self._lasting)
        self._modules.use(settings.module_settings)
        self._context.sizes = settings.sizes
        context.enter(self._context)
        if settings.log_levels:
            forward(settings.log_levels, self._tell)
        me = self._context.current
        me.name, me.shared = "setup", loads(settings.shared)
        setup, teardown = (None, None) if is_actor else loads(settings.hooks)
        if setup:
            before = self._modules.snapshot()
            me.local = self._functions.set_up(setup, me.shared)
            self._modules.keep_what_setup_changed(before)
        self._stopping.keep_handler()
        self._keeps_mail = settings.keeps_mail and not is_actor
        if self._marks is not None:
            self._marks.loaded(-1)
        return teardown

    def _lasting(self) -> list[Any]:
        return [self._context.current.local, self._context.current.shared, *self._functions.lasting()]

    def _loaded(self, marks: Marks, position: int) -> None:
        if self._kept_functions != self._functions.ever_kept or marks.counts[0] != marks.marked:
            self._kept_functions = self._functions.ever_kept
            marks.loaded(position)

    def _run(self, message: ToWorker) -> FromWorker:
        assert message[0] == "batch" or message[0] == "actor"
        self._modules.sources.update(message[1])
        if message[2] is not None:
            self._values = self._context.module_settings = self._modules.completed(message[2])
        fault = None
        if message[0] == "actor":
            fault = self._act(*message[3:])
        else:
            self._batch(*message[3:])
            if message[6] is None:  # each call has done the rest for itself
                return "done", self._post is not None, None, NO_USAGE
        self._stopping.die_if_told()
        return "done", self._settle(), fault, self._meter.read()

    def _use(self) -> None:
        if self._values:
            self._modules.use(self._values)
            self._values = ()

    def _batch(self, cwd: str, name: str, code: Packed, first: int | None, items: list[Any], inputs: Inputs) -> None:
        """Run the items of a map from its index ``first`` on or, without that, calls with a name each."""
        me, stopping, marks = self._context.current, self._stopping, self._marks
        counts, ends, memory = self._buffer.counts, self._buffer.ends, self._buffer.memory
        begun, limit, ended = shared_buffer.BEGUN, shared_buffer.LIMIT, shared_buffer.ENDED
        dumps, fchdir, sigterm = pickle.dumps, os.fchdir, int(signal.SIGTERM)
        written = marks.counts if marks else None
        function: Any = None
        reusable, folder, at = False, -1, shared_buffer.FIRST
        me.name, self._has_spoken = name, False
        for position, item in enumerate(items):
            counts[begun] = position + 1
            if position >= counts[limit]:  # the agent has taken the rest back
                counts[begun] = position
                break
            doing, children = _ARRIVING, None
            if first is None:
                counts[shared_buffer.ENTERED] = position + 1
                self._context.begin(item[0])
            else:
                me.index = first + position
            try:
                if not reusable:
                    folder = os.open(cwd, getattr(os, "O_PATH", os.O_RDONLY)) if folder < 0 else folder
                    fchdir(folder)
                    function, reusable = self._load(code, inputs, position)
                else:
                    fchdir(folder)  # the last item may have left it
                if first is None:
                    args, kwargs = loads(item[1])
                    if marks is not None:
                        self._loaded(marks, position)
                    doing = ""
                    value = function(*args, **kwargs)
                    doing = _LEAVING
                    value, children = self._context.end(value)
                else:
                    args = item if type(item) is tuple else loads(item)
                    doing = ""
                    value = function(*args)
                    doing = _LEAVING
                result: Any = dumps(value, 5) if type(value) in _NUMBERS else pickles.pack_result(value, True)
            except BaseException as error:
                self._context.entries = None
                result = pickles.fault_of(error, "cannot enter its directory" if folder < 0 else doing)
            if self._context.is_forked:
                self._settle()
                os._exit(0)
            if marks and written and (written[0] != marks.marked or not position or first is None):
                self._has_spoken |= marks.ended(position)
            if first is None or stopping.is_told or handler_of(sigterm) is not stopping.own_handler:
                stopping.die_if_told()
            if self._post is not None:
                self._post.flush()
                result = self._with_mail(result)
            if first is None:
                result = self._report_of_call(result, children)
            if type(result) is bytes and (end := at + len(result)) <= shared_buffer.SIZE and end - at < LARGE:
                memory[at:end] = result
                at = end
            else:
                self._tell(("item", position, result))
                if first is None:
                    counts[limit] = 0
            ends[position] = at
            counts[ended] = position + 1
        if marks is not None and first is not None:
            marks.ended(len(items))
        me.index = None
        pickles.set_inputs([])
        if folder >= 0:
            os.close(folder)

    def _load(self, code: Packed, inputs: Inputs, position: int) -> tuple[Any, bool]:
        self._use()
        pickles.set_inputs(inputs)
        loaded = self._functions.load(code, reusable=not inputs)
        if self._marks is not None:
            self._loaded(self._marks, position)
        return loaded

    def _report_of_call(self, result: Result, children: Packed | None) -> bytes | CallReport:
        """What the agent is told of a call that has ended.

        One that has printed, logged, sent mail or used a file is the last of its batch. So all that the agent hears in
        other ways belongs to the call that has begun last.
        """
        has_mail = self._settle()
        has_printed = any(fcntl.ioctl(pipe, termios.FIONREAD, _NO_BYTES) != _NO_BYTES for pipe in self._pipes)
        if has_mail or has_printed or self._has_spoken or isinstance(result, Fault):
            self._buffer.counts[shared_buffer.LIMIT] = 0
        report = time.time(), result, children, self._meter.read()
        return marshal.dumps(report) if type(result) is type(children or b"") is bytes else report  # type: ignore[arg-type]

    def _act(self, cwd: str, name: str, recipe: Packed) -> Fault | None:
        from mpirun_kit.farm.actors import Actor

        post = self.post()
        self._context.current.name = post.own_name = Actor.name = name
        try:
            os.chdir(cwd)
            self._use()
            kind, args, kwargs = loads(recipe)
            actor = kind(*args, **kwargs)
            post.flush(("up", name))
            while (delivery := post.inbox.get()) is not None:
                _handle(actor, post, delivery)
            if hasattr(actor, "close"):
                actor.close()
        except BaseException as error:
            return pickles.fault_of(error)
        return None


def _handle(actor: Any, post: MailClient, delivery: Delivery) -> None:
    _, name, source, actor.sender, letters, asks, weight = delivery
    for position, letter in enumerate(letters):
        answer: Result
        try:
            value = actor.handle(loads(letter))
            answer = pickles.pack_result(value) if position in asks else b""
        except Exception as error:
            answer = pickles.fault_of(error)
        if position in asks:
            post.flush(("answer", name, source, asks[position], answer))
        elif isinstance(answer, Fault):
            post.flush(("fault", name, answer))
    post.flush(("handled", name, source, len(letters), len(asks), weight))


def main() -> None:
    os.set_inheritable(_MAIL, False)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable()
    stopping = Stopping()
    worker = WorkerProcess(stopping)
    with contextlib.suppress(BrokenPipeError, ConnectionResetError, ToldToStop):
        worker.serve()
    stopping.die_if_told()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if multiprocessing := sys.modules.get("multiprocessing.process"):
        vars(multiprocessing)["_children"].clear()  # or Python would wait for the daemons that tasks left
    if any(not thread.daemon and thread is not threading.main_thread() for thread in threading.enumerate()):
        threading.Timer(1, os._exit, (0,)).start()  # nor is a thread waited for, beyond a moment
