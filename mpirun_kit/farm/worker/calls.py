"""A process that runs functions, or one actor, and reports what they log and use. All users' code runs here."""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import numbers
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from resource import RUSAGE_CHILDREN, RUSAGE_SELF, getrusage
from typing import TYPE_CHECKING, Any

from mpirun_kit.errors import FarmError
from mpirun_kit.farm import context
from mpirun_kit.farm.resume.digests import ATOMS
from mpirun_kit.farm.wire import added_tasks, pickles
from mpirun_kit.farm.wire.blobs import LARGE, Packed, loads
from mpirun_kit.farm.wire.frames import BlockingChannel
from mpirun_kit.farm.wire.messages import (
    Delivery,
    Fault,
    FromWorker,
    Inputs,
    ModuleValues,
    Result,
    ToWorker,
    Usage,
    WorkerSettings,
    unknown,
)
from mpirun_kit.farm.wire.sent_mail import SentMail
from mpirun_kit.farm.worker import script_globals, script_modules, shared_buffer
from mpirun_kit.farm.worker.stopping import Stopping, ToldToStop, handler_of
from mpirun_kit.observer import library

if TYPE_CHECKING:
    from mpirun_kit.farm.actors.mail import MailClient
    from mpirun_kit.farm.worker.marks import Marks

_SLACK = 8 << 10  # kB that a task may inherit of an earlier one's peak


class UsageMeter:
    """Measures each task's peak memory and CPU time."""

    def __init__(self) -> None:
        self._cpu = 0.0
        self._floor = 0  # kB
        self._children_faults = 0
        self.read()

    def read(self) -> Usage:
        """Since the last reading."""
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
    """A number stays one, so that a format such as ``%(error).2f`` works for numpy's too."""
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


_JOBS, _MAIL, _BUFFER = 3, 4, 5
_ARRIVING, _LEAVING = "could not be unpickled on its node", "returned a result that cannot be pickled"
_NUMBERS = frozenset({type(None), bool, int, float})


class WorkerProcess:
    """The main loop of a worker."""

    def __init__(self, stopping: Stopping) -> None:
        self._channel = BlockingChannel(_JOBS)
        self._buffer = shared_buffer.SharedBuffer(_BUFFER)
        os.close(_BUFFER)
        self._sending = threading.RLock()
        self._post: MailClient | None = None
        self._functions = script_globals.Functions()
        self._modules = script_modules.modules
        self._values: ModuleValues = ()  # that its modules have yet to be given
        self._keeps_mail = False
        self._sent: SentMail | None = None  # by the task that is running
        self._forked = False  # a task forked, and this is the copy
        self._stopping = stopping
        self._marks: Marks | None = None
        self._kept_functions = 0  # when the marks last heard of one
        self._context: context.WorkerContext
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._forked = True
        if hasattr(self, "_context"):
            self._context.is_forked = True

    def _tell(self, message: FromWorker) -> None:
        if self._forked:
            os._exit(0)
        with self._sending:
            self._channel.send([message])

    def _log(self, text: str) -> None:
        if self._forked:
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
        if self._forked:
            raise FarmError(f"Actors cannot be reached {context.IN_A_FORK}")
        with self._sending:
            if self._post is None:
                from mpirun_kit.farm.actors.mail import MailClient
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
        meter = UsageMeter()
        while (messages := self._channel.receive()) and messages[0][0] != "finish":
            if messages[0][0] == "modules":
                self._modules.sources.update(messages[0][1])
                continue
            result, children = self._run(messages.pop())
            self._stopping.die_if_told()
            self._tell(("done", self._settle(), result, children, meter.read()))
            del result, children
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
        """Return the teardown."""
        sys.path[:] = settings.path
        sys.argv[:] = settings.argv
        time.tzset()
        sys.meta_path.insert(0, self._modules)
        if not is_actor and (setting := os.environb.get(library.FILES.encode())):
            from mpirun_kit.farm.worker.marks import Marks

            self._marks = Marks(setting, self._lasting)
        self._modules.use(settings.module_settings)
        self._context = context.WorkerContext(settings.sizes, self._log, self.post)
        self._context.stop_time = lambda: self._buffer.stop_at[0]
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

    def _loaded(self, marks: Marks, position: int = 0) -> None:
        if self._kept_functions != self._functions.ever_kept or marks.counts[0] != marks.marked:
            self._kept_functions = self._functions.ever_kept
            marks.loaded(position)

    def _run(self, message: ToWorker) -> tuple[Result | None, Packed | None]:
        assert message[0] != "start" and message[0] != "modules" and message[0] != "finish"
        if message[2] is not None:
            self._values = self._context.module_settings = self._modules.completed(message[2])
        if message[0] == "call":
            result, children = self._call(message[1], *message[3:])
            return self._with_mail(result), children
        if message[0] == "chunk":
            self._chunk(message[1], *message[3:])
            return None, None
        if message[0] == "actor":
            return self._act(message[1], *message[3:]), None
        unknown(message)

    def _use(self) -> None:
        if self._values:
            self._modules.use(self._values)
            self._values = ()

    def _call(
        self, cwd: str, name: str, code: Packed, arguments: Packed, inputs: Inputs
    ) -> tuple[Result, Packed | None]:
        doing, marks = "cannot enter its directory", self._marks
        self._context.begin(name)
        try:
            os.chdir(cwd)
            doing = _ARRIVING
            self._use()
            if inputs:
                pickles.set_inputs(inputs)
            function, _ = self._functions.load(code, reusable=not inputs)
            args, kwargs = loads(arguments)
            if marks is not None:
                self._loaded(marks)
            doing = ""
            value = function(*args, **kwargs)
            doing = _LEAVING
            children = self._context.end(value)
            result = pickles.pack_result(value if children.forward is None else None, borrow=True)
            return result, added_tasks.pack(children) if children.entries else None
        except BaseException as error:
            self._context.end(None)
            return pickles.fault_of(error, doing), None
        finally:
            if inputs:
                pickles.set_inputs([])
            if marks is not None and not self._forked:
                marks.ended()

    def _chunk(self, cwd: str, name: str, code: Packed, first: int, items: list[Any]) -> None:
        me = self._context.current
        me.name = name
        counts, ends, memory = self._buffer.counts, self._buffer.ends, self._buffer.memory
        begun, limit, ended = shared_buffer.BEGUN, shared_buffer.LIMIT, shared_buffer.ENDED
        stopping, sigterm = self._stopping, int(signal.SIGTERM)
        marks = self._marks
        written = marks.counts if marks else None
        function: Any = None
        reusable, folder, at = False, -1, shared_buffer.FIRST
        for position, item in enumerate(items):
            counts[begun] = position + 1
            if position >= counts[limit]:  # the agent has taken the rest back
                counts[begun] = position
                break
            doing = _ARRIVING
            me.index = first + position
            try:
                if not reusable:
                    self._use()
                    folder = os.open(cwd, getattr(os, "O_PATH", os.O_RDONLY)) if folder < 0 else folder
                    function, reusable = self._functions.load(code)
                    if marks is not None:
                        self._loaded(marks, position)
                os.fchdir(folder)  # the last item may have left it
                args = item if type(item) is tuple else loads(item)
                doing = ""
                value = function(*args)
                doing = _LEAVING
                result: Result = pickle.dumps(value, 5) if type(value) in _NUMBERS else pickles.pack_result(value, True)
            except BaseException as error:
                result = pickles.fault_of(error, "cannot enter its directory" if folder < 0 else doing)
            if marks and written and (written[0] != marks.marked or not position) and not self._forked:
                marks.ended(position)
            if stopping.is_told or handler_of(sigterm) is not stopping.own_handler:
                stopping.die_if_told()
            if self._post is not None:
                self._post.flush()
                result = self._with_mail(result)
            if type(result) is bytes and (end := at + len(result)) <= shared_buffer.SIZE and len(result) < LARGE:
                if self._forked:
                    os._exit(0)
                memory[at:end] = result
                at = end
            else:
                self._tell(("item", position, result))
            ends[position] = at
            counts[ended] = position + 1
        if marks is not None and not self._forked:
            marks.ended(len(items))
        me.index = None
        if folder >= 0:
            os.close(folder)

    def _act(self, cwd: str, name: str, recipe: Packed) -> Result:
        from mpirun_kit.farm.actors.actor import Actor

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
        return b""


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
