"""Loads environment modules with the site's own ``module`` command, and gives what they set to a program."""

import functools
import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from mpirun_kit import shells
from mpirun_kit.errors import ModuleError
from mpirun_kit.expr import arguments
from mpirun_kit.expr.arguments import THREADS, Variables
from mpirun_kit.expr.commands import Runner, Stage
from mpirun_kit.expr.discarded import usage_of
from mpirun_kit.expr.ranks import MPIRank, change_each, distinct
from mpirun_kit.units import brief

_WITHIN = 300  # seconds
_NO_COMMAND = 99
# ``module`` is a function. Where the caller's shell has not exported it, it is defined as a login would.
_SCRIPT = f"""
exec 3>&1 >&2
set +eux
for file in "$MODULESHOME/init/bash" /etc/profile.d/*lmod.sh /etc/profile.d/modules.sh; do
    if [ "$(type -t module)" != function ] && [ -r "$file" ]; then . "$file"; fi
done
[ "$(type -t module)" = function ] || exit {_NO_COMMAND}
command -p env -0 >&3
module load "$@" 3>&- || exit 1
printf '\\0' >&3
command -p env -0 >&3
"""


class ModuleEffects(NamedTuple):
    """What loading some modules does to the environment."""

    variables: Variables
    removed: tuple[str, ...]


def load(names: tuple[str, ...], own: Variables, environ: Mapping[str, str]) -> ModuleEffects:
    """Find what modules change.

    The program's ``own`` variables are among the changes. Each beats a module's, unless that only adds to it.
    """
    changes = _load(names, tuple({**environ, **dict(own)}.items()), os.getcwd()) if names else ModuleEffects((), ())
    variables = dict(changes.variables)
    for name, value in own:
        if f":{value}:" not in f":{variables.get(name, '')}:":
            variables[name] = value
    return ModuleEffects(
        tuple(sorted({**dict(own), **variables}.items())),
        tuple(name for name in changes.removed if name not in dict(own)),
    )


@functools.lru_cache(maxsize=64)
def _load(names: tuple[str, ...], environ: Variables, cwd: str) -> ModuleEffects:
    what = f"Cannot load {brief(' '.join(names))}"
    argv = [shells.default_shell(), "--norc", "-c", _SCRIPT, "bash", *names]
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, env=dict(environ), timeout=_WITHIN)
    except subprocess.TimeoutExpired:
        raise ModuleError(f"{what}: the module command gave no answer in {_WITHIN} s. Try it by hand.") from None
    if done.returncode == _NO_COMMAND:
        raise ModuleError(f"{what}: there is no module command here. In the job script, write: export -f module")
    said = " ".join(done.stderr.decode(errors="replace").split())
    before, has_loaded, after = done.stdout.partition(b"\0\0")
    old, new = _variables(before), _variables(after)
    if done.returncode or not has_loaded or _failed_with_status_0(names, said, new):
        raise ModuleError(f"{what}. The module command says: {brief(said, 600) or 'nothing, and fails.'}")
    changed = tuple((name, value) for name, value in new.items() if old.get(name) != value)
    return ModuleEffects(changed, tuple(sorted(old.keys() - new.keys())))


def _failed_with_status_0(names: tuple[str, ...], said: str, environ: Mapping[str, str]) -> bool:
    """Whether it failed. Environment Modules 3 only prints ``where:ERROR:n:``. Others count if a module is absent."""
    listed = [f"{name}/" for name in environ.get("LOADEDMODULES", "").split(":")]
    are_loaded = all(any(each.startswith(f"{name}/") for each in listed) for name in names)
    return bool(re.search(r"\):ERROR:\d+:", said)) or ("ERROR:" in said and not are_loaded)


def _variables(listing: bytes) -> dict[str, str]:
    """The variables that ``env -0`` lists, without the count of threads, which is the expression's to give."""
    pairs = (os.fsdecode(entry).partition("=") for entry in listing.split(b"\0"))
    return {name: value for name, _, value in pairs if name and name not in ("_", THREADS)}


def names_in(stage: Stage) -> tuple[str, ...]:
    """The modules that a stage needs. Those of a batch's commands are loaded when the batch is written."""
    if stage.job is None or stage.job.ranks.check_serial()[0]:
        return stage.module_names
    return tuple(dict.fromkeys(name for rank in distinct(stage.job.ranks) for name in rank.module_names))


def _removing(names: tuple[str, ...]) -> tuple[str, ...]:
    return ("env", *(word for name in names for word in ("-u", name)), "--") if names else ()


def loaded_stage(stage: Stage, environ: Mapping[str, str]) -> Stage:
    """The same stage, with the variables that its modules set in place of their names."""
    if not names_in(stage):
        return stage
    if stage.job is None:
        changes = load(stage.module_names, stage.environ, environ)
        prefix = (*_removing(changes.removed), *stage.prefix_words)
        return replace(stage, environ=changes.variables, prefix_words=prefix, module_names=())

    def change(rank: MPIRank) -> dict[str, Any]:
        if not rank.module_names:
            return {}
        own = arguments.variables(arguments.without(stage.environ, THREADS), dict(rank.environ))
        changes = load(rank.module_names, own, environ)
        prefix = (*_removing(changes.removed), *rank.prefix_words)
        return {"environ": changes.variables, "prefix_words": prefix, "module_names": ()}

    ranks = change_each(stage.job.ranks, ".modules(...)", change)
    usage_of(ranks).use()
    return replace(stage, job=replace(stage.job, ranks=ranks))


def loaded(runner: Runner, environ: Mapping[str, str]) -> Runner:
    if not any(map(names_in, runner.stages)):
        return runner
    return Runner(tuple(loaded_stage(stage, environ) for stage in runner.stages), runner.stdin, runner.stdout)
