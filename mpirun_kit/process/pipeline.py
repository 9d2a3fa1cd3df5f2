"""Opens a pipeline's redirects, starts its stages, listens to their output and collects their statuses.

Redirects are opened in the caller, so that a mistake raises there and spoils no file. No Python code runs in a forked
child.
"""

import contextlib
import errno
import functools
import os
import resource
import select
import signal
import stat
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from mpirun_kit.errors import InvalidRunArgument, SiteError, is_on_command_line, term
from mpirun_kit.expr.arguments import KEPT_BY_CLEARENV
from mpirun_kit.expr.commands import BOTH_WAYS, Redirect, Runner
from mpirun_kit.process import descriptors, tree
from mpirun_kit.units import shell_status

BROKEN_PIPE = (-signal.SIGPIPE, 128 + signal.SIGPIPE)


def require_directory(path: str) -> None:
    """Raise unless a program could be started in ``path``."""
    if not (os.path.isdir(path) and os.access(path, os.X_OK)):
        code = errno.EACCES if os.path.isdir(path) else errno.ENOTDIR if os.path.exists(path) else errno.ENOENT
        raise OSError(code, f"Cannot run in the directory given to {term('cd')}: {os.strerror(code)}", path)


class Streams(contextlib.ExitStack):
    """Descriptors that the caller holds only until the children have them. None is this process's own stream."""

    def __init__(self) -> None:
        super().__init__()
        self.source: int | None = None
        self.final: int | None = None
        self.errors: list[int | None] = []  # of each stage, once the redirects are open
        self._input: tuple[int, int] | None = None
        self._outputs: dict[tuple[int, int], int] = {}

    def own(self, descriptor: int) -> int:
        self.callback(os.close, descriptor)
        return descriptor

    def input(self, source: Redirect | bytes | None) -> int | None:
        if source is None:
            return None
        if isinstance(source, bytes):  # a file, so that no thread must feed it and a child may leave it unread
            import tempfile

            file = self.enter_context(tempfile.TemporaryFile())
            file.write(source)
            file.seek(0)
            return file.fileno()
        if not isinstance(source.target, str):
            with contextlib.suppress(OSError):  # Python may have read ahead of where its user stands
                os.lseek(source.target.fileno(), source.target.tell(), os.SEEK_SET)
            return self.own(os.dup(source.target.fileno()))
        descriptor = self.enter_context(open(source.target, "rb", buffering=0)).fileno()
        self._input = _identity(descriptor)
        return descriptor

    def output(self, redirect: Redirect) -> int:
        """Open a file for writing. Two names for one file share a descriptor, so neither overwrites the other."""
        if not isinstance(redirect.target, str):
            redirect.target.flush()
            return self.own(os.dup(redirect.target.fileno()))
        flags = os.O_WRONLY | os.O_CREAT | (os.O_APPEND if redirect.append else 0)
        descriptor = self.own(os.open(redirect.target, flags, 0o666))
        if (identity := _identity(descriptor)) is None:
            return descriptor
        if identity == self._input and not redirect.append:
            raise InvalidRunArgument(f"{redirect.target} {BOTH_WAYS}")
        if identity not in self._outputs and not redirect.append:
            os.ftruncate(descriptor, 0)
        return self._outputs.setdefault(identity, descriptor)


def _identity(descriptor: int) -> tuple[int, int] | None:
    status = os.fstat(descriptor)
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


OnData = Callable[[bytes], None]


class Taps:
    """One pipe and one copying thread for each stream."""

    def __init__(self) -> None:
        self._ended, self._end = os.pipe()
        self._threads: list[threading.Thread] = []

    def open(self, destination: int | None, listeners: Sequence[OnData]) -> int:
        """A descriptor for the command to write to, which the caller must close."""
        copy = None if destination is None else descriptors.private(os.dup(destination))
        source, sink = os.pipe()
        arguments = descriptors.private(source), copy, listeners
        thread = threading.Thread(target=self._copy, args=arguments, name="mpirun_kit output", daemon=True)
        self._threads.append(thread)
        thread.start()
        return sink

    def _copy(self, source: int, destination: int | None, listeners: Sequence[OnData]) -> None:
        poller = select.poll()
        poller.register(source, select.POLLIN)
        poller.register(self._ended, select.POLLIN)
        try:
            while source in (ready := dict(poller.poll())) and (data := os.read(source, 1 << 20)):
                for listener in listeners:
                    listener(data)
                if destination is not None:
                    _write(destination, data)
                if self._ended in ready:  # that read emptied the pipe; a daemon may hold it open for ever
                    break
        except BrokenPipeError:  # the command finds its own pipe broken in turn
            pass
        finally:
            os.close(descriptors.release(source))
            if destination is not None:
                os.close(descriptors.release(destination))

    def close(self) -> None:
        """Copy what is left once the command has ended."""
        os.write(self._end, b"\n")
        for thread in self._threads:
            thread.join()
        os.close(self._end)
        os.close(self._ended)


def _write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            poller = select.poll()
            poller.register(descriptor, select.POLLOUT)
            poller.poll()
        except BrokenPipeError:
            raise
        except OSError:  # a full disk costs the output, as it would with no tap, and does not end the command
            return


_stack_lock = threading.Lock()


class ReadyStage(NamedTuple):
    """A stage with nothing left to decide. In ``env``, None removes a variable.

    ``refusal`` is a status and message to give in place of starting it. ``on_errors`` hears its standard error.
    """

    argv: Sequence[str]
    env: Mapping[str, str | None]
    clear: bool
    cwd: str | None
    stack: int | None
    refusal: tuple[int, str] | None
    on_errors: OnData | None


class Pipeline:
    """The processes of one command. ``divert`` takes the place of this process's streams 1 and 2."""

    def __init__(
        self, token: str, runner: Runner, environ: Mapping[str, str], divert: Callable[[int, bytes], None] | None
    ) -> None:
        self.token = token
        self.environ = environ
        self.listeners: list[OnData] = []  # hear all output, wherever it goes
        self.output = b""
        self.complaints: list[str] = []
        self._runner = runner
        self._divert = divert
        self._streams = Streams()
        self._taps: Taps | None = None
        self._stages: list[subprocess.Popen[bytes] | int] = []
        self.has_spawned = False  # set first, since a signal may unwind a start that has already made its process
        self._captured: int | None = None
        self._pipes: dict[int, str] = {}  # that only its own processes can have, by the descriptor in which they would

    def open(self, capture: bool) -> None:
        """Open the redirects, if that is not yet done."""
        streams, runner = self._streams, self._runner
        if streams.errors:
            return
        for stage in runner.stages:
            if stage.cwd is not None:
                require_directory(stage.cwd)
        streams.source = streams.input(runner.stdin)
        streams.final = streams.output(runner.stdout) if runner.stdout else None
        streams.errors = [streams.output(s.stderr) if isinstance(s.stderr, Redirect) else None for s in runner.stages]
        if capture and streams.final is None:
            self._captured, streams.final = os.pipe()
            self._pipes[1] = tree.pipe_name(streams.own(streams.final))

    def start(self, commands: Sequence[ReadyStage], capture: bool) -> None:
        with self._streams as streams:
            self.open(capture)
            source = streams.source
            for command, stage, error in zip(commands, self._runner.stages, streams.errors, strict=True):
                last = command is commands[-1]
                following, target = (None, streams.final) if last else map(streams.own, os.pipe())
                sink = self._tapped(1, target) if last else target
                if stage.stderr != "stdout":
                    error = self._tapped(2, error, command.on_errors)
                elif command.on_errors:
                    error = self._tapped(1, target, command.on_errors)
                else:
                    error = 1 if sink is None else sink
                self._stages.append(self._spawn(command, source, sink, error))
                source = following

    def _tapped(self, number: int, target: int | None, own: OnData | None = None) -> int | None:
        """What a command writes to so that it reaches ``target``, or with None our stream ``number``."""
        listeners = [*self.listeners, own] if own else list(self.listeners)
        if target is None and self._divert:
            listeners.append(functools.partial(self._divert, number))
        elif not listeners:
            return target
        elif target is None:
            target = number
        self._taps = self._taps or Taps()
        return self._streams.own(self._taps.open(target, listeners))

    def _spawn(
        self, command: ReadyStage, stdin: int | None, stdout: int | None, stderr: int | None
    ) -> subprocess.Popen[bytes] | int:
        refusal = command.refusal
        if refusal is None:
            try:
                with stack_limit(command.stack):
                    env = self._environment(command)
                    marks = [self._mark()] if command.clear else []
                    self.has_spawned = True
                    return subprocess.Popen(
                        command.argv,
                        stdin=stdin,
                        stdout=stdout,
                        stderr=stderr,
                        cwd=command.cwd,
                        env=env,
                        pass_fds=marks,
                    )
            except OSError as error:
                if error.filename is None:  # out of processes or descriptors: no fault of the program
                    raise
                refusal = cannot_run(command.argv[0], error.errno)
        self.complain(refusal[1], stderr)
        return refusal[0]

    def _mark(self) -> int:
        """A descriptor by which to find the processes of a command whose environment cannot hold the token."""
        descriptor, _ = map(self._streams.own, os.pipe())
        self._pipes[descriptor] = tree.pipe_name(descriptor)
        return descriptor

    def complain(self, message: str, stderr: int | None) -> None:
        """Say, once, why a program could not be run."""
        if message not in self.complaints:
            self.complaints.append(message)
            line = os.fsencode(f"mpirun-kit: {message}\n")
            if stderr is None and self._divert:
                self._divert(2, line)
                return
            with contextlib.suppress(OSError):
                os.write(2 if stderr is None else stderr, line)

    def _environment(self, command: ReadyStage) -> dict[bytes, bytes]:
        if self.environ is os.environ:
            env = tree.raw_environ().copy()
        else:
            env = {os.fsencode(key): os.fsencode(value) for key, value in self.environ.items()}
        if command.clear:
            env = {key: env[key] for key in map(os.fsencode, KEPT_BY_CLEARENV) if key in env}
        if command.cwd and b"PWD" in env:  # as a shell's cd would
            env[b"PWD"] = os.fsencode(os.path.abspath(command.cwd))
        for key, value in command.env.items():
            if value is None:
                env.pop(os.fsencode(key), None)
            else:
                env[os.fsencode(key)] = os.fsencode(value)
        if not command.clear:
            env[tree.MARK.encode()] = tree.marked(self.environ, self.token).encode()
        return env

    @property
    def pids(self) -> list[int]:
        """The stages that have not been waited for."""
        return [stage.pid for stage in self._stages if not isinstance(stage, int) and stage.returncode is None]

    def pid_of(self, index: int) -> int | None:
        """The process of a stage, while it runs."""
        stage = self._stages[index] if index < len(self._stages) else 0
        return None if isinstance(stage, int) or stage.returncode is not None else stage.pid

    def collect(self) -> list[int]:
        """Block until the command has ended and all its output has gone where it should. Return each status."""
        self._streams.close()
        reader = None
        if self._taps is not None and self._captured is not None:  # a tap holds that pipe open until it is closed
            reader = threading.Thread(target=self._read, daemon=True)
            reader.start()
        else:
            self._read()
        statuses = self._wait()
        if reader is not None:
            reader.join()
        return statuses

    def _read(self) -> None:
        """Block until all captured output has come."""
        if self._captured is not None:
            descriptor, self._captured = self._captured, None
            with open(descriptor, "rb", buffering=0) as pipe:
                self.output = pipe.readall()

    def _wait(self) -> list[int]:
        """Wait for the stages, and then close the taps."""
        statuses = [stage if isinstance(stage, int) else stage.wait() for stage in self._stages]
        taps, self._taps = self._taps, None
        if taps is not None:
            taps.close()
        return statuses

    def stop(self, grace: float = tree.GRACE, hurry: threading.Event | None = None, is_patient: bool = False) -> None:
        """End every process that the command started, as ``tree.stop`` does."""
        if self.has_spawned:
            tree.stop(self.token, [*self.pids, *tree.holders(self._pipes)], grace, hurry, is_patient)

    def abandon(self, stop: Callable[[], object]) -> None:
        """Stop it by calling ``stop``, and release what ``collect`` would have."""
        self._streams.close()
        stop()
        if self._captured is not None:
            os.close(self._captured)
            self._captured = None
        self._wait()


def deciding_stage(statuses: Sequence[int]) -> int:
    """The stage with the highest status. An upstream SIGPIPE is no failure."""
    last = len(statuses) - 1
    counted = [last, *(index for index in range(last) if statuses[index] not in BROKEN_PIPE)]
    return max(counted, key=lambda index: shell_status(statuses[index]))


def cannot_run(program: str, code: int | None) -> tuple[int, str]:
    """A shell's status, and a plain message, for a program that could not be started."""
    if code in (errno.ENOENT, errno.ENOTDIR):
        if os.path.isfile(program) and os.sep in program:
            return 126, f"{program}: its interpreter was not found. Check its #! line, and for CRLF line ends."
        hint = "Check the path." if os.sep in program else "Check the name and PATH; a local file needs ./ in front."
        if " " in program:
            words = "Give each word by itself, and each word of a prefix its own --prefix."
            hint = words if is_on_command_line() else "Arguments go in [...], not in the name."
        return 127, f"{program}: not found. {hint}"
    hints = {errno.EACCES: " Try chmod +x.", errno.ENOEXEC: " A script needs a #! line."}
    return 126, f"{program}: cannot be executed: {os.strerror(code or 0)}.{hints.get(code or 0, '')}"


@contextlib.contextmanager
def stack_limit(size: int | None) -> Iterator[None]:
    """Set the stack limit while a child is started, which inherits it. -1 is unlimited."""
    if size is None:
        yield
        return
    with _stack_lock:
        soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
        if hard != resource.RLIM_INFINITY and not 0 <= size <= hard:
            raise SiteError(
                f"The site's stack limit ({'unlimited' if size < 0 else f'{size // 1024} KiB'}) is above this job's "
                f"hard limit ({hard // 1024} KiB). Lower 'stack' in the site file, or have the hard limit raised."
            )
        resource.setrlimit(resource.RLIMIT_STACK, (resource.RLIM_INFINITY if size < 0 else size, hard))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_STACK, (soft, hard))
