"""Format 3 counted a module by its whole source, and by a digest of the values that the script had given it.

It did not record which values those were, so the likely choices are tried until one gives a stored digest.
"""

import ast
import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from mpirun_kit.farm.functions import digests
from mpirun_kit.farm.functions.module_values import Reached
from mpirun_kit.farm.functions.own_modules import Closure, OwnModule, main_script
from mpirun_kit.farm.state.records import Stamp

PART = "a setting of the module "
_MOST_TRIES = 3000


class OldSettings:
    """``bases`` are all that a folder holds."""

    def __init__(self, bases: Mapping[int, Mapping[str, Stamp]]) -> None:
        self._stored = {(name, stamp) for parts in bases.values() for name, stamp in parts.items() if PART in name}

    def accepted(self, closure: Closure, reached: Reached) -> dict[str, set[Stamp]]:
        """The stamps that the parts of that format may have, if nothing has changed."""
        found = {name: {stamp} for name, stamp in closure.sources.items()}
        for module in closure.modules:
            stored = {stamp for name, stamp in self._stored if name == PART + module.name}
            found[PART + module.name] = set()
            for stamp in itertools.islice(_stamps(module, reached), _MOST_TRIES if stored else 0):
                found[PART + module.name] |= {stamp} & stored
                if found[PART + module.name] == stored:
                    break
        return found

    def of_items(self, closure: Closure, reached: Reached) -> Iterator[list[object]]:
        """What the objects in an item of a map may have brought with them."""
        sources = sorted((module.name, module.digest) for module in closure.modules)
        choices = [
            [(PART + each.name, stamp) for stamp in itertools.islice(_stamps(each, reached), 4)]
            for each in closure.modules
        ]
        return ([*sources, *sorted(parts)] for parts in itertools.islice(itertools.product(*choices), 16))


def _stamps(module: OwnModule, reached: Reached) -> Iterator[Stamp]:
    """A value that the call reaches, and that is not the constant of the source, must be among those that counted."""
    scope = vars(sys.modules[module.name]).copy() if module.name in sys.modules else {}
    script = script.text.decode(errors="replace") if (script := main_script()) else ""
    groups: dict[str, dict[str, Any]] = {}
    for name, value in scope.items():
        if isinstance(value, type) and name in script:
            members = {
                f"{name}.{key}": each
                for key, each in vars(value).items()
                if key[0] != "_" and not hasattr(each, "__get__")
            }
            groups[name] = {name: value} | {key: each for key, each in members.items() if digests.digest(each)}
        elif name[:2] != "__" and not (callable(value) or isinstance(value, ModuleType)) and digests.digest(value):
            groups[name] = {name: value}
    used = {path[0] for home, path, *_ in reached.values if home == module.name}
    certain = {
        name
        for name, value in _constants(module).items()
        if name in used & groups.keys() and repr(scope[name]) != repr(value)
    }
    likely = sorted(groups.keys() - certain, key=lambda name: (name not in script, name not in used))
    describer = digests.Describer()
    fewest_first = (
        each for size in range(len(likely) + 1) for each in itertools.combinations(likely[: 100 // max(size, 1)], size)
    )
    for names in itertools.chain(itertools.islice(fewest_first, 2), [used & groups.keys(), likely], fewest_first):
        counted = sorted(item for name in {*certain, *names} for item in groups[name].items())
        yield ((digests.digest(counted, describer) or b"").hex(),)


@functools.cache
def _constants(module: OwnModule) -> dict[str, Any]:
    """Those with a public name. The others may be caches, which did not count."""
    found = {}
    for step in module.tree.body:
        if isinstance(step, ast.Assign) and (name := getattr(step.targets[0], "id", "_"))[0] != "_":
            with contextlib.suppress(ValueError, TypeError):
                found[name] = ast.literal_eval(step.value)
    return found
