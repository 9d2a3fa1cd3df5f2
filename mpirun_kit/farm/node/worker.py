"""A process that runs functions, or one actor. All of a farm's user code runs here."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import pickle
import select
import struct
import sys
import threading
from typing import TYPE_CHECKING, Any

from mpirun_kit.farm import context, packing
from mpirun_kit.farm.protocol import ACTOR, CALL, Fault
from mpirun_kit.farm.wire import BlockingChannel, Message

if TYPE_CHECKING:
    from mpirun_kit.farm.post import Post

_JOBS, _MAIL, _TICKETS, _ITEMS = 3, 4, 5, 6
_ITEM = struct.Struct("<H")
_function = functools.lru_cache(maxsize=64)(pickle.loads)


class Worker:
    def __init__(self) -> None:
        self._channel = BlockingChannel(_JOBS)
        self._sending = threading.RLock()
        self._post: Post | None = None
        self._pid = os.getpid()
        self._me: context.Current

    def _tell(self, *message: Any) -> None:
        if os.getpid() != self._pid:  # a task forked, and its copy came back here
            os._exit(0)
        with self._sending:
            self._channel.send([message])

    def _settle(self) -> bool:
        """Send what the task left in buffers, so that it arrives before the result."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        if self._post is not None:
            self._post.flush()
        return self._post is not None

    def post(self) -> Post:
        with self._sending:
            if self._post is None:
                from mpirun_kit.farm.post import Post

                channel = BlockingChannel(_MAIL)
                self._post = Post(channel.send)
                threading.Thread(target=self._listen, args=(channel, self._post), daemon=True).start()
            return self._post

    def _listen(self, channel: BlockingChannel, post: Post) -> None:
        while (messages := channel.receive()) is not None:
            for message in messages:
                post.receive(message)
        os._exit(1)  # the agent has gone

    def serve(self) -> None:
        [(_, is_actor, sys.path[:], shared, hooks, sizes)] = self._channel.receive() or sys.exit(1)
        me = self._me = context.Current(sizes, lambda text: self._tell("log", text), self.post)
        context._current.append(me)
        try:
            me.name, me.shared = "setup", pickle.loads(shared)
            setup, teardown = (None, None) if is_actor else pickle.loads(hooks)
            me.local = setup(me.shared) if setup else None
        except BaseException as error:
            self._settle()
            self._tell("fatal", packing.fault_of(error))
            return
        self._settle()
        self._tell("ready")
        while (messages := self._channel.receive()) and messages[0][0] != "finish":
            kind, cwd, *payload = messages[0]
            run: Any = self._call if kind == CALL else self._act if kind == ACTOR else self._chunk
            result, family = run(cwd, *payload)
            self._tell("done", self._settle(), result, family)
            if is_actor:
                return
        try:
            if teardown and messages:
                me.name = "teardown"
                teardown(me.local)
        except BaseException as error:
            self._tell("teardown", packing.fault_of(error))
        self._settle()

    def _call(
        self, cwd: str, name: str, code: bytes, arguments: bytes, inputs: Any
    ) -> tuple[bytes | Fault, bytes | None]:
        me, doing = self._me, "could not be unpickled on its node"
        family: list[tuple[Any, ...]] = []
        me.name, me._family = name, family
        try:
            os.chdir(cwd)
            packing.set_inputs(inputs)
            function, (args, kwargs) = pickle.loads(code) if inputs else _function(code), pickle.loads(arguments)
            doing = ""
            value = function(*args, **kwargs)
            doing = "returned a result that cannot be pickled"
            forward = value._number if isinstance(value, context.Child) and value._family is family else None
            result = packing.pack_result(None if forward is not None else value)
            return result, pickle.dumps((sys.version_info[:2], forward, family), 5) if family else None
        except BaseException as error:
            return packing.fault_of(error, doing), None
        finally:
            me._family = None

    def _chunk(self, cwd: str, head: tuple[str, bytes], items: list[tuple[Any, ...] | bytes]) -> tuple[None, None]:
        self._me.name, code = head
        function, spilled = None, False
        for item in items:
            try:
                os.read(_TICKETS, 1)
            except BlockingIOError:  # the agent has taken the rest back
                break
            doing = "could not be unpickled on its node"
            try:
                if function is None:
                    os.chdir(cwd)
                    function = _function(code)
                args = pickle.loads(item) if isinstance(item, bytes) else item
                doing = ""
                value = function(*args)
                doing = "returned a result that cannot be pickled"
                result: bytes | Fault = packing.pack_result(value)
            except BaseException as error:
                result = packing.fault_of(error, doing)
            if self._post is not None:
                self._post.flush()
            # A write of up to PIPE_BUF is whole or nothing. After one result has gone the other way, all must.
            if not spilled and isinstance(result, bytes) and len(result) + _ITEM.size <= select.PIPE_BUF:
                with contextlib.suppress(BlockingIOError):
                    os.write(_ITEMS, _ITEM.pack(len(result)) + result)
                    continue
            spilled = True
            self._tell("item", result)
        return None, None

    def _act(self, cwd: str, name: str, recipe: bytes) -> tuple[bytes | Fault, None]:
        from mpirun_kit.farm.actors import Actor

        post = self.post()
        self._me.name = post.own_name = Actor.name = name
        try:
            os.chdir(cwd)
            kind, args, kwargs = pickle.loads(recipe)
            actor = kind(*args, **kwargs)
            post.flush(("up", name))
            while (message := post.inbox.get())[0] == "deliver":
                self._handle(actor, post, message)
            if hasattr(actor, "close"):
                actor.close()
        except BaseException as error:
            return packing.fault_of(error), None
        return b"", None

    def _handle(self, actor: Any, post: Post, message: Message) -> None:
        _, name, source, actor.sender, letters, asks, weight = message
        for position, letter in enumerate(letters):
            try:
                value = actor.handle(pickle.loads(letter))
                if position in asks:
                    post.flush(("reply", name, source, asks[position], packing.pack_result(value)))
            except Exception as error:
                fault = packing.fault_of(error)
                post.flush(
                    ("reply", name, source, asks[position], fault) if position in asks else ("fault", name, fault)
                )
        post.flush(("handled", name, source, len(letters), len(asks), weight))


def main() -> None:
    for descriptor in (_MAIL, _TICKETS, _ITEMS):
        os.set_inheritable(descriptor, False)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable()
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):
        Worker().serve()
    if multiprocessing := sys.modules.get("multiprocessing.process"):
        multiprocessing._children.clear()  # or Python would wait for the daemons that tasks left
    if any(not thread.daemon and thread is not threading.main_thread() for thread in threading.enumerate()):
        threading.Timer(1, os._exit, (0,)).start()  # nor is a thread waited for, beyond a moment
