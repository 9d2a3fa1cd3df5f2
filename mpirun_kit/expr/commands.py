"""Serial commands, pipelines and lazy MPI launches, and the shell text that has the same effect as running them."""

from __future__ import annotations

import itertools
import os
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import IO, Any, Literal, NamedTuple

import mpirun_kit
from mpirun_kit import errors
from mpirun_kit.errors import InvalidRunArgument, MPIProgSyntaxError, NotValidPosixSh
from mpirun_kit.expr import arguments
from mpirun_kit.expr.arguments import (
    THREADS,
    Carriers,
    carried,
    carriers_for,
    change_directory,
    command_text,
    pipeline_text,
    printing,
    shown,
)
from mpirun_kit.expr.discarded import Tracked, Usage, derived, usage_of
from mpirun_kit.expr.ranks import MPIRanks

BOTH_WAYS = (
    "is both input and output, and would be emptied before it is read. Write to another name and rename it afterwards."
)


@dataclass(frozen=True, slots=True)
class Redirect:
    """A file, by name or already open, that takes the place of a stream."""

    target: str | IO[Any]
    append: bool = False

    @classmethod
    def to(cls, target: Any, append: bool = False) -> Redirect:
        if not hasattr(target, "fileno"):
            return cls(arguments.name(target, "A redirect's file"), bool(append))
        try:
            target.fileno()
        except (OSError, ValueError):
            raise InvalidRunArgument(
                f"{target!r} is not an open file that a program can use. For text, use << or runstr()."
            ) from None
        return cls(target)

    def __repr__(self) -> str:
        return repr(self.target) + (", append=True" if self.append else "")


@dataclass(frozen=True, slots=True)
class Target:
    """Where to launch, and counts that stand in for produtil's variables. None leaves a choice open."""

    launcher: str | None = None
    site: str | None = None
    total_tasks: int | None = None
    nodesize: int | None = None
    hyperthreads: int | None = None


@dataclass(frozen=True, slots=True)
class Job:
    """What ``mpirun()`` was asked for."""

    ranks: MPIRanks
    allranks: bool = False
    label_io: bool = False
    scheduler_distribution: str | None = None


@dataclass(frozen=True, slots=True)
class Stage:
    """One program of a pipeline. ``threads`` is 0 when ``openmp()`` was given no count."""

    kind: Literal["exe", "bigexe", "batchexe", "mpirun"]
    argv: tuple[str, ...] = ()
    job: Job | None = None
    target: Target = Target()
    environ: arguments.Variables = ()
    clear: bool = False
    cwd: str | None = None
    threads: int | None = None
    stderr: Redirect | Literal["stdout"] | None = None
    prefix_words: tuple[str, ...] = ()
    module_names: tuple[str, ...] = ()

    @property
    def words(self) -> tuple[str, ...]:
        """All that a serial program is started by."""
        return (*self.prefix_words, *self.argv)

    def __repr__(self) -> str:
        if self.job is None:
            inner = [repr(self.argv[0])]
        else:
            options = ("allranks", "label_io", "scheduler_distribution")
            inner = [repr(self.job.ranks)]
            inner += [f"{key}={value!r}" for key in options if (value := getattr(self.job, key))]
            inner += [f"{key}={value!r}" for key in ("launcher", "site") if (value := getattr(self.target, key))]
        result = f"{self.kind}({', '.join(inner)})"
        if self.threads is not None:
            result = f"openmp({result}, {self.threads})" if self.threads else f"openmp({result})"
        result += (".clearenv()" if self.clear else "") + arguments.settings_repr(self)
        if self.stderr is not None:
            result += ".err2out()" if self.stderr == "stdout" else f".err({self.stderr!r})"
        return result


def _state_of(stage: Stage) -> list[Any]:
    """A stage's fields. Stored stages and their digests lack the last two, so those are left out unless set."""
    values = [getattr(stage, each.name) for each in fields(stage)]
    return values if any(values[-2:]) else values[:-2]


def _set_state(stage: Stage, values: list[Any]) -> None:
    for each, value in zip(fields(stage), (*values, (), ()), strict=False):
        object.__setattr__(stage, each.name, value)


for _name, _method in (("__getstate__", _state_of), ("__setstate__", _set_state)):  # dataclass() would replace them
    setattr(Stage, _name, _method)


@dataclass(frozen=True, slots=True)
class Runner(Tracked):
    """A command or pipeline. Every method and operator returns a changed copy.

    Input goes to the first stage; arguments, environment, directory and output go to the last.
    """

    stages: tuple[Stage, ...]
    stdin: Redirect | bytes | None = None
    stdout: Redirect | None = None
    _usage: Usage = field(default_factory=Usage, compare=False)

    __iter__ = None  # or Python would iterate for ever through __getitem__

    def __getitem__(self, args: Any) -> Runner:
        last = self.stages[-1]
        if last.job is None:
            return change_last(self, "[...]", argv=last.argv + arguments.arguments(args))
        if len({rank.argv for rank, _ in last.job.ranks.groups()}) > 1:
            raise MPIProgSyntaxError(
                "Arguments after mpirun() of several programs could belong to any of them. "
                "Put them on the rank: mpi('prog')['arg']."
            )
        return change_ranks(self, "[...]", last.job.ranks[args])

    def argins(self, index: int, arg: Any) -> Runner:
        """Insert an argument before word ``index``; the program is word 0."""
        last = self.stages[-1]
        if last.job is not None:
            raise MPIProgSyntaxError("argins() cannot edit a launcher's line. Use .addlocalopts() or a site file.")
        return change_last(self, ".argins(...)", argv=last.argv[:index] + arguments.arguments(arg) + last.argv[index:])

    def args(self) -> Iterator[str]:
        """The last stage's words. For ``mpirun()``, the launch line on this machine."""
        last = self.stages[-1]
        return iter(last.words if last.job is None else mpirun_kit.plan(Runner((last,))).argv)

    def env(self, /, **values: Any) -> Runner:
        """Set variables, over the environment as it is at run time."""
        return change_last(self, ".env(...)", environ=arguments.variables(self.stages[-1].environ, values))

    def getenv(self, name: str) -> str:
        """A value set by ``env``. Raises KeyError if there is none."""
        return dict(self.stages[-1].environ)[name]

    def clearenv(self) -> Runner:
        """Start from an empty environment, but for PATH, HOME, USER and LOGNAME."""
        return change_last(self, ".clearenv()", environ=(), clear=True)

    def copyenv(self) -> Runner:
        """Undo ``clearenv``."""
        return change_last(self, ".copyenv()", clear=False)

    def cd(self, directory: str | os.PathLike[str]) -> Runner:
        """Run in ``directory``. Redirects still name files in the caller's."""
        return change_last(self, ".cd(...)", cwd=arguments.name(directory, "A directory"))

    def prefix(self, *words: Any) -> Runner:
        """Put a container, a profiler or another command in front of the program, and of any earlier prefix."""
        last = self.stages[-1]
        if last.job is not None:
            return change_ranks(self, ".prefix(...)", last.job.ranks.prefix(*words))
        return change_last(self, ".prefix(...)", prefix_words=arguments.prefix_words(words) + last.prefix_words)

    def modules(self, *names: Any) -> Runner:
        """Run the program with these environment modules loaded, over those of the script."""
        last = self.stages[-1]
        if last.job is not None:
            return change_ranks(self, ".modules(...)", last.job.ranks.modules(*names))
        return change_last(self, ".modules(...)", module_names=last.module_names + arguments.module_names(names))

    def inp(self, source: Any, string: bool = False) -> Runner:
        """Read standard input from a file or, with ``string``, from the value itself."""
        if self.stdin is not None:
            raise errors.MultipleStdin(f"{shown(self)} already has its input. Give it only once.")
        if not string:
            return derived(self, ".inp(...)", stdin=Redirect.to(source))
        if source is None:
            raise InvalidRunArgument("The text for standard input is None. Give '' for no input.")
        data = source if isinstance(source, (bytes, bytearray)) else str(source).encode("utf-8", "surrogateescape")
        return derived(self, ".inp(...)", stdin=bytes(data))

    def out(self, target: Any, append: bool = False) -> Runner:
        """Send standard output to a file."""
        if self.stdout is not None:
            raise errors.MultipleStdout(f"{shown(self)} already has its output redirected. Redirect it only once.")
        return derived(self, ".out(...)", stdout=Redirect.to(target, append))

    def err(self, target: Any, append: bool = False) -> Runner:
        """Send standard error to a file."""
        return self._stderr(".err(...)", Redirect.to(target, append))

    def err2out(self) -> Runner:
        """Send standard error wherever standard output goes."""
        return self._stderr(".err2out()", "stdout")

    def _stderr(self, call: str, stderr: Redirect | Literal["stdout"]) -> Runner:
        if self.stages[-1].stderr is not None:
            raise errors.MultipleStderr(f"{shown(self)} already has its errors redirected. Redirect them only once.")
        return change_last(self, call, stderr=stderr)

    __lt__ = inp
    __gt__ = out
    __pos__ = err2out

    def __lshift__(self, text: Any) -> Runner:
        return self.inp(text, string=True)

    def __rshift__(self, target: Any) -> Runner:
        return self.out(target, append=True)

    def __ge__(self, target: Any) -> Runner:
        return self.out(target).err2out()

    def pipeto(self, other: Runner) -> Runner:
        """Pipe standard output into ``other``."""
        if not isinstance(other, Runner):
            raise errors.InvalidPipeline(f"Cannot pipe into {shown(other)}. Make it a command with exe() or mpirun().")
        if self.stdout is not None:
            raise errors.MultipleStdout(f"{shown(self)} cannot feed a pipe: its output is already redirected.")
        # Python reads a | b << "text" as a | (b << "text"), and the text is meant for the whole pipeline.
        hands_on_text = isinstance(other.stdin, bytes) and self.stdin is None
        if other.stdin is not None and not hands_on_text:
            raise errors.MultipleStdin(f"{shown(other)} cannot read from a pipe: it already has its input.")
        usage_of(other).use()
        stdin = other.stdin if hands_on_text else self.stdin
        return derived(self, ".pipeto(...)", stages=self.stages + other.stages, stdin=stdin, stdout=other.stdout)

    __or__ = pipeto

    @property
    def threads(self) -> int | None:
        """The count given to ``openmp``, if any."""
        last = self.stages[-1]
        return last.job.ranks.threads if last.job else last.threads or None

    def to_shell(self) -> str:
        """POSIX shell text with the same effect. ``mpirun()`` is planned for this machine."""

        def stage_text(stage: Stage) -> str:
            depends_on_machine = stage.job is not None or stage.threads == 0 or stage.module_names
            return mpirun_kit.plan(Runner((stage,))).to_shell() if depends_on_machine else serial_text(stage)

        self._usage.use()
        return shell_text(self, stage_text)

    def __repr__(self) -> str:
        result = " | ".join(map(repr, self.stages))
        if len(self.stages) > 1 and (self.stdin is not None or self.stdout):
            result = f"({result})"
        if isinstance(self.stdin, bytes):
            result += f".inp({self.stdin.decode('utf-8', 'surrogateescape')!r}, string=True)"
        elif self.stdin:
            result += f".inp({self.stdin!r})"
        return f"{result}.out({self.stdout!r})" if self.stdout else result


def change_ranks(runner: Runner, call: str, ranks: MPIRanks, **changes: Any) -> Runner:
    """A copy whose last stage, a launch, has these ranks."""
    usage_of(ranks).use()
    job = runner.stages[-1].job
    return change_last(runner, call, job=job and replace(job, ranks=ranks), **changes)


def change_last(runner: Runner, call: str, **changes: Any) -> Runner:
    """A copy whose last stage has these fields. ``call`` is how the user asked for that."""
    return derived(runner, call, stages=(*runner.stages[:-1], replace(runner.stages[-1], **changes)))


class PrivateCommand(NamedTuple):
    """Shell text, and the variables to run it with."""

    text: str
    variables: dict[str, str]


def private_command(runner: Runner) -> PrivateCommand:
    """A serial command, for the kit's own use. It treats its files as ``checkrun`` does."""
    carriers = carriers_for(pair for stage in runner.stages for pair in stage.environ)

    def text_of(runner: Runner) -> str:
        return shell_text(runner, lambda stage: serial_text(stage, carriers))

    text = text_of(runner)
    errors = (stage.stderr for stage in runner.stages if not isinstance(stage.stderr, str))
    outputs = [each for each in (runner.stdout, *errors) if each is not None]
    replaced = [_file(each) for each in outputs if not each.append]
    if len(outputs) > 1 and replaced:  # two names for one file must not overwrite each other
        pairs = itertools.combinations(map(_file, outputs), 2)
        are_same = " || ".join(f"[ {one} -ef {other} ]" for one, other in pairs)
        emptying = "".join(f"[ -p {name} ] || true > {name} || exit 126; " for name in dict.fromkeys(replaced))
        text = f"{emptying}if {are_same}; then {text_of(_appending(runner))}; else {text}; fi"
    checks = _checks(runner, replaced) if outputs else ""
    return PrivateCommand(checks + text, carried(carriers))


def _appending(runner: Runner) -> Runner:
    def changed(stream: Any) -> Any:
        return replace(stream, append=True) if stream and not isinstance(stream, str) else stream

    stages = tuple(replace(stage, stderr=changed(stage.stderr)) for stage in runner.stages)
    return replace(runner, stages=stages, stdout=changed(runner.stdout))


def _checks(runner: Runner, replaced: list[str]) -> str:
    """Commands that fail before any output is opened."""
    checks = [f"( {change_directory(stage.cwd)} )" for stage in runner.stages if stage.cwd is not None]
    if runner.stdin is not None and not isinstance(runner.stdin, bytes):
        source = _file(runner.stdin)
        checks.append(f"[ -r {source} ] || true < {source}")
        complaint = f"! printf 'mpirun-kit: %s {BOTH_WAYS}\\n' {source} >&2"
        checks += [f"[ ! -f {source} ] || [ ! {source} -ef {name} ] || {complaint}" for name in replaced]
    return "".join(f"{check} || exit; " for check in checks)


def shell_text(runner: Runner, stage_text: Callable[[Stage], str]) -> str:
    """The whole of a command: input, stages and output."""
    last = runner.stages[-1]
    text, errors = stage_text(last), " 2>&1" if _same_file(last.stderr, runner.stdout) else _stderr(last)
    if earlier := [stage_text(stage) + _stderr(stage) for stage in runner.stages[:-1]]:
        text, errors = pipeline_text([*earlier, text + errors]), ""
    if isinstance(runner.stdin, bytes):
        text = f"{printing(runner.stdin)} | {text}"
    elif runner.stdin:
        text += f" < {_file(runner.stdin)}"
    if runner.stdout:
        text += f" {'>>' if runner.stdout.append else '>'} {_file(runner.stdout)}"
    return text + errors


def serial_text(stage: Stage, carriers: Carriers | None = None) -> str:
    threads = {THREADS: str(stage.threads)} if stage.threads else {}
    assert not stage.module_names, "they are loaded first"
    text = command_text(stage.words, {**threads, **dict(stage.environ)}.items(), stage.clear, carriers)
    return text if stage.cwd is None else f"( {change_directory(stage.cwd)} && exec {text} )"


def _stderr(stage: Stage) -> str:
    if stage.stderr is None or isinstance(stage.stderr, str):
        return " 2>&1" if stage.stderr else ""
    return f" 2{'>>' if stage.stderr.append else '>'} {_file(stage.stderr)}"


def _same_file(stderr: Redirect | str | None, stdout: Redirect | None) -> bool:
    if stderr is None or isinstance(stderr, str) or stdout is None:
        return False
    return os.path.normpath(_file(stderr)) == os.path.normpath(_file(stdout))


def _file(redirect: Redirect) -> str:
    if not isinstance(redirect.target, str):
        raise NotValidPosixSh(f"The open file {redirect.target!r} cannot go into shell text. Redirect to its name.")
    return shlex.quote(redirect.target)
