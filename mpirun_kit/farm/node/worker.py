"""A process that runs functions, or one actor. All of a farm's user code runs here."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import sys
import threading
from typing import TYPE_CHECKING, Any

from mpirun_kit.farm import context, packing
from mpirun_kit.farm.describe import family as families
from mpirun_kit.farm.ipc.frames import BlockingChannel
from mpirun_kit.farm.messages import Delivery, Fault, FromWorker, Inputs, Result, ToWorker, WorkerSettings, unknown
from mpirun_kit.farm.node import board, script
from mpirun_kit.farm.node.meter import Meter
from mpirun_kit.farm.values import LARGE, Packed, loads

if TYPE_CHECKING:
    from mpirun_kit.farm.ipc.mail import Post

_JOBS, _MAIL, _BOARD = 3, 4, 5
_ARRIVING, _LEAVING = "could not be unpickled on its node", "returned a result that cannot be pickled"
_NUMBERS = frozenset({type(None), bool, int, float})


class Worker:
    def __init__(self) -> None:
        self._channel = BlockingChannel(_JOBS)
        self._board = board.Board(_BOARD)
        os.close(_BOARD)
        self._sending = threading.RLock()
        self._post: Post | None = None
        self._functions = script.Functions()
        self._forked = False  # a task forked, and this is the copy
        os.register_at_fork(after_in_child=lambda: setattr(self, "_forked", True))
        self._context: context.Worker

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

    def post(self) -> Post:
        with self._sending:
            if self._post is None:
                from mpirun_kit.farm.ipc.lane import Lane
                from mpirun_kit.farm.ipc.mail import Post

                channel = BlockingChannel(_MAIL)
                self._post = Post(channel.send, lambda step: step(), Lane("callbacks"))
                threading.Thread(target=self._listen, args=(channel, self._post), daemon=True).start()
            return self._post

    def _listen(self, channel: BlockingChannel, post: Post) -> None:
        while (messages := channel.receive()) is not None:
            for message in messages:
                post.receive(message)
        os._exit(1)  # the agent has gone

    def serve(self) -> None:
        [(_, settings, is_actor)] = self._channel.receive() or sys.exit(1)
        try:
            teardown = self._set_up(settings, is_actor)
        except BaseException as error:
            self._settle()
            self._tell(("fatal", packing.fault_of(error)))
            return
        del settings
        self._settle()
        self._tell(("ready",))
        meter = Meter()
        while (messages := self._channel.receive()) and messages[0][0] != "finish":
            result, family = self._run(messages.pop())
            self._tell(("done", self._settle(), result, family, meter.read()))
            del result, family
            if is_actor:
                return
        try:
            if teardown and messages is not None:
                self._context.current.name = "teardown"
                teardown(self._context.current.local)
        except BaseException as error:
            self._tell(("teardown", packing.fault_of(error)))
        self._settle()

    def _set_up(self, settings: WorkerSettings, is_actor: bool) -> Any:
        """Return the teardown."""
        sys.path[:] = settings.path
        sys.argv[:] = settings.argv
        self._context = context.Worker(settings.sizes, self._log, self.post)
        context.enter(self._context)
        if settings.log_levels:
            from mpirun_kit.farm.node.records import forward

            forward(settings.log_levels, self._tell)
        me = self._context.current
        me.name, me.shared = "setup", loads(settings.shared)
        setup, teardown = (None, None) if is_actor else loads(settings.hooks)
        me.local = self._functions.set_up(setup, me.shared) if setup else None
        return teardown

    def _run(self, message: ToWorker) -> tuple[Result | None, Packed | None]:
        if message[0] == "call":
            return self._call(*message[1:])
        if message[0] == "chunk":
            self._chunk(*message[1:])
            return None, None
        if message[0] == "actor":
            return self._act(*message[1:]), None
        assert message[0] != "start" and message[0] != "finish"
        unknown(message)

    def _call(
        self, cwd: str, name: str, code: Packed, arguments: Packed, inputs: Inputs
    ) -> tuple[Result, Packed | None]:
        doing = "cannot enter its directory"
        self._context.begin(name)
        try:
            os.chdir(cwd)
            doing = _ARRIVING
            if inputs:
                packing.set_inputs(inputs)
            function, _ = self._functions.load(code, reusable=not inputs)
            args, kwargs = loads(arguments)
            doing = ""
            value = function(*args, **kwargs)
            doing = _LEAVING
            family = self._context.end(value)
            result = packing.pack_result(value if family.forward is None else None, borrow=True)
            return result, families.pack(family) if family.entries else None
        except BaseException as error:
            self._context.end(None)
            return packing.fault_of(error, doing), None
        finally:
            if inputs:
                packing.set_inputs([])

    def _chunk(self, cwd: str, name: str, code: Packed, items: list[Any]) -> None:
        self._context.current.name = name
        counts, ends, memory = self._board.counts, self._board.ends, self._board.memory
        begun, limit, ended = board.BEGUN, board.LIMIT, board.ENDED
        function: Any = None
        reusable, folder, at = False, -1, board.FIRST
        for position, item in enumerate(items):
            counts[begun] = position + 1
            if position >= counts[limit]:  # the agent has taken the rest back
                counts[begun] = position
                break
            doing = _ARRIVING
            try:
                if not reusable:
                    folder = os.open(cwd, getattr(os, "O_PATH", os.O_RDONLY)) if folder < 0 else folder
                    function, reusable = self._functions.load(code)
                os.fchdir(folder)  # the last item may have left it
                args = item if type(item) is tuple else loads(item)
                doing = ""
                value = function(*args)
                doing = _LEAVING
                result: Result = pickle.dumps(value, 5) if type(value) in _NUMBERS else packing.pack_result(value, True)
            except BaseException as error:
                result = packing.fault_of(error, "cannot enter its directory" if folder < 0 else doing)
            if self._post is not None:
                self._post.flush()
            if type(result) is bytes and (end := at + len(result)) <= board.SIZE and len(result) < LARGE:
                if self._forked:
                    os._exit(0)
                memory[at:end] = result
                at = end
            else:
                self._tell(("item", position, result))
            ends[position] = at
            counts[ended] = position + 1
        if folder >= 0:
            os.close(folder)

    def _act(self, cwd: str, name: str, recipe: Packed) -> Result:
        from mpirun_kit.farm.actors import Actor

        post = self.post()
        self._context.current.name = post.own_name = Actor.name = name
        try:
            os.chdir(cwd)
            kind, args, kwargs = loads(recipe)
            actor = kind(*args, **kwargs)
            post.flush(("up", name))
            while (delivery := post.inbox.get()) is not None:
                _handle(actor, post, delivery)
            if hasattr(actor, "close"):
                actor.close()
        except BaseException as error:
            return packing.fault_of(error)
        return b""


def _handle(actor: Any, post: Post, delivery: Delivery) -> None:
    _, name, source, actor.sender, letters, asks, weight = delivery
    for position, letter in enumerate(letters):
        answer: Result
        try:
            value = actor.handle(loads(letter))
            answer = packing.pack_result(value) if position in asks else b""
        except Exception as error:
            answer = packing.fault_of(error)
        if position in asks:
            post.flush(("answer", name, source, asks[position], answer))
        elif isinstance(answer, Fault):
            post.flush(("fault", name, answer))
    post.flush(("handled", name, source, len(letters), len(asks), weight))


def main() -> None:
    os.set_inheritable(_MAIL, False)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable()
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):
        Worker().serve()
    if multiprocessing := sys.modules.get("multiprocessing.process"):
        vars(multiprocessing)["_children"].clear()  # or Python would wait for the daemons that tasks left
    if any(not thread.daemon and thread is not threading.main_thread() for thread in threading.enumerate()):
        threading.Timer(1, os._exit, (0,)).start()  # nor is a thread waited for, beyond a moment
