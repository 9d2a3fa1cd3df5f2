"""The functions that start an expression."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from mpirun_kit.errors import ComplexProgInput, InvalidRunArgument, MPIAllRanksError, NotSerialProg
from mpirun_kit.expr import arguments
from mpirun_kit.expr.arguments import shown
from mpirun_kit.expr.commands import Job, Runner, Stage, Target, change_last, change_ranks
from mpirun_kit.expr.discarded import Usage, usage_of
from mpirun_kit.expr.ranks import MPIRank, MPIRanks, change_each
from mpirun_kit.units import brief, whole

if TYPE_CHECKING:
    from logging import Logger

PathName = str | os.PathLike[str]
RunnerOrRanks = TypeVar("RunnerOrRanks", Runner, MPIRanks)


def _program(
    kind: Literal["exe", "bigexe", "batchexe"],
    name: PathName,
    *,
    env: Mapping[str, Any] | None = None,
    cd: PathName | None = None,
    clearenv: bool = False,
    mpiimpl: Target | None = None,
    **unknown: Any,
) -> Runner:
    if unknown:
        raise InvalidRunArgument(
            f"{kind}() has no keyword {next(iter(unknown))}=. It takes env, cd, clearenv, mpiimpl."
        )
    stage = Stage(
        kind,
        (arguments.name(name, "A program's name"),),
        target=mpiimpl or Target(),
        environ=arguments.variables((), env) if env else (),
        clear=bool(clearenv),
        cwd=None if cd is None else arguments.name(cd, "A directory"),
    )
    return Runner((stage,))


def exe(name: PathName, **settings: Any) -> Runner:
    """A serial program. It goes to a compute node where the site runs scripts on a separate batch node.

    The keywords ``env=``, ``cd=`` and ``clearenv=`` act like the methods of those names.
    """
    return _program("exe", name, **settings)


def bigexe(name: PathName, **settings: Any) -> Runner:
    """produtil's older name for ``exe``."""
    return _program("bigexe", name, **settings)


def batchexe(name: PathName, **settings: Any) -> Runner:
    """A serial program that always runs where the script does."""
    return _program("batchexe", name, **settings)


def alias(arg: RunnerOrRanks) -> RunnerOrRanks:
    """An equal expression, which stays as it is even under the stand-in for produtil."""
    require_expression(arg, "alias")
    usage_of(arg).run()
    return replace(arg, _usage=Usage(is_alias=True)) if Usage.changes_in_place else arg  # type: ignore[type-var]


def mpi(arg: PathName | Sequence[Any] | Runner | MPIRanks) -> MPIRanks:
    """One rank of an MPI program, from its name, a list of words, or a command without redirects."""
    if isinstance(arg, MPIRanks):
        if arg.check_serial()[0]:
            raise ComplexProgInput(f"mpi() cannot make MPI ranks of {brief(shown(arg))}. Give it the program's name.")
        return arg
    if not isinstance(arg, Runner):
        argv = arguments.arguments(arg) if isinstance(arg, (list, tuple)) else (arg,)
        return MPIRank((arguments.name(argv[0] if argv else "", "A program's name"), *cast("tuple[str]", argv[1:])))
    stage = arg.stages[0]
    if len(arg.stages) > 1 or arg.stdin is not None or arg.stdout or stage.stderr or stage.job or stage.clear:
        raise ComplexProgInput(
            f"{brief(shown(arg))} cannot be an MPI rank: ranks have no redirects, pipes or clearenv of their own. "
            "Put those on the launch: mpirun(mpi('prog')*4) > 'file'."
        )
    usage_of(arg).run()
    return replace(rank_of(stage), environ=stage.environ, cwd=stage.cwd, openmp=stage.threads)


def rank_of(stage: Stage) -> MPIRank:
    """A serial stage's program, with what stands around it."""
    return MPIRank(stage.argv, prefix_words=stage.prefix_words, module_names=stage.module_names)


def mpiserial(arg: PathName | Runner | MPIRanks) -> MPIRanks:
    """One serial command of a batch. Add several together and give the sum to ``mpirun``."""
    if isinstance(arg, MPIRanks) and not arg.check_serial()[1]:
        return arg
    if isinstance(arg, MPIRanks) or (isinstance(arg, Runner) and any(stage.job for stage in arg.stages)):
        raise NotSerialProg(f"mpiserial() takes serial commands, not {brief(shown(arg))}. Add MPI jobs to a Farm.")
    runner = arg if isinstance(arg, Runner) else exe(arg)
    usage_of(runner).run()
    return MPIRank(runner=runner, openmp=runner.stages[-1].threads)


def mpirun(
    arg: MPIRanks | Runner,
    *,
    allranks: bool = False,
    launcher: str | None = None,
    site: PathName | None = None,
    label_io: bool = False,
    scheduler_distribution: str | None = None,
    mpiimpl: Target | None = None,
    logger: Logger | None = None,
) -> Runner:
    """A command that launches ranks. The machine is looked at only when it is planned or run.

    ``allranks`` repeats a single rank as the job card says. ``label_io`` marks each line of output with its rank.
    """
    require_expression(arg, "mpirun")
    ranks = mpi(arg) if isinstance(arg, Runner) else arg
    usage_of(ranks).run()
    if allranks and ranks.nranks() != 1:
        raise MPIAllRanksError(
            f"allranks=True repeats one rank, but {brief(shown(ranks))} has {ranks.nranks()}. "
            "Leave out either allranks or the counts."
        )
    target = mpiimpl or Target()
    target = replace(target, launcher=launcher or target.launcher, site=os.fspath(site) if site else target.site)
    job = Job(ranks, bool(allranks), bool(label_io), scheduler_distribution)
    result = Runner((Stage("mpirun", job=job, target=target),))
    if logger is not None:
        logger.debug("Will launch %r", result)
    return result


def openmp(arg: RunnerOrRanks, threads: int | None = None, *, mpiimpl: Target | None = None) -> RunnerOrRanks:
    """Give a program, or each rank, ``threads`` threads and as many CPUs.

    With no count, ``OMP_NUM_THREADS`` decides at run time; failing that, the size of the node.
    """
    require_expression(arg, "openmp")
    count = 0 if threads is None else whole(threads, "The number of threads")

    def keep(environ: arguments.Variables) -> arguments.Variables:
        return arguments.without(environ, arguments.THREADS) if count else environ

    if isinstance(arg, MPIRanks):

        def change(rank: MPIRank) -> dict[str, Any]:
            inner = {"runner": openmp(rank.runner, threads)} if rank.runner else {}
            return {"openmp": count or rank.openmp or 0, "environ": keep(rank.environ), **inner}

        return change_each(arg, " with openmp()", change)
    last = arg.stages[-1]
    changes: dict[str, Any] = {"environ": keep(last.environ), "target": mpiimpl or last.target}
    if last.job is None:
        return change_last(arg, " with openmp()", threads=count or last.threads or 0, **changes)
    return change_ranks(arg, " with openmp()", openmp(last.job.ranks, threads), **changes)


def require_expression(arg: object, caller: str) -> None:
    """Refuse anything but a command or ranks, explaining the usual slips."""
    if isinstance(arg, bool):
        raise InvalidRunArgument(
            f"{caller}() was given {arg}. Python reads cmd < 'in' > 'out' as a chain of comparisons. "
            "Use parentheses: (cmd < 'in') > 'out', or cmd.inp('in').out('out')."
        )
    if not isinstance(arg, (Runner, MPIRanks)):
        raise InvalidRunArgument(
            f"{caller}() takes a command or ranks, not {brief(shown(arg))}. Build one with exe('prog') or mpi('prog')."
        )


def as_runner(arg: Runner | MPIRanks, caller: str, **launch: Any) -> Runner:
    """``arg`` as a command about to be run, with ``mpirun``'s keywords applied to its launches."""
    require_expression(arg, caller)
    given = {key: value for key, value in launch.items() if value}
    if isinstance(arg, MPIRanks):
        return mpirun(arg, **given)
    usage_of(arg).run()
    if not given:
        return arg
    if (only := given.keys() - {"launcher", "site", "mpiimpl"}) and not any(stage.job for stage in arg.stages):
        raise InvalidRunArgument(f"{caller}(): {min(only)}= applies to MPI launches, and {brief(shown(arg))} has none.")
    return Runner(tuple(_retarget(stage, given) for stage in arg.stages), arg.stdin, arg.stdout)


def _retarget(stage: Stage, given: dict[str, Any]) -> Stage:
    job = stage.job or Job(MPIRank(stage.argv))  # a serial stage takes only the target
    old = {"allranks": job.allranks, "label_io": job.label_io, "scheduler_distribution": job.scheduler_distribution}
    new = mpirun(job.ranks, **{**old, "mpiimpl": stage.target, **given}).stages[0]
    return replace(stage, job=stage.job and new.job, target=new.target)
