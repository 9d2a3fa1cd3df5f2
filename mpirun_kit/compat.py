"""Makes produtil's launching modules resolve to the kit. ``python -m mpirun_kit.compat SCRIPT`` runs a script so."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from types import ModuleType

import mpirun_kit
from mpirun_kit import mpiprog, prog
from mpirun_kit.errors import MpirunKitError
from mpirun_kit.expr.discarded import Usage


class _LaterFolders:
    """Where the rest of produtil is. Scripts often put it on ``sys.path`` themselves, just before they import it."""

    def __iter__(self) -> Iterator[str]:
        return filter(os.path.isdir, [os.path.join(folder, "produtil") for folder in sys.path])


def stand_in_for_produtil() -> None:
    """Make ``produtil.run``, ``produtil.prog`` and ``produtil.mpiprog`` the kit's. Call it before they are imported.

    The rest of produtil, if it is installed, stays as it is.
    """
    ours = {"run": mpirun_kit, "prog": prog, "mpiprog": mpiprog}
    for name, module in ours.items():
        if sys.modules.get(f"produtil.{name}", module) is not module:
            raise MpirunKitError(
                f"produtil.{name} is already imported, so parts of this program would go on using it. "
                "Call stand_in_for_produtil() before any import of produtil."
            )
    Usage.changes_in_place = True
    sys.modules.update({f"produtil.{name}": module for name, module in ours.items()})
    if "produtil" not in sys.modules and importlib.util.find_spec("produtil") is None:
        sys.modules["produtil"] = ModuleType("produtil", "A stand-in that holds run, prog and mpiprog.")
        vars(sys.modules["produtil"])["__path__"] = _LaterFolders()
    vars(importlib.import_module("produtil")).update(ours)


def _run_script(words: list[str]) -> int:
    if not words or not os.path.isfile(words[0]):
        wants_help = words[:1] in (["-h"], ["--help"])
        usage = "usage: python -m mpirun_kit.compat SCRIPT [ARG...]   (runs a produtil script on the kit)"
        problem = f"There is no script {words[0]}.\n" if words and not wants_help else ""
        print(problem + usage, file=sys.stdout if wants_help else sys.stderr)
        return 0 if wants_help else 2
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = os.path.dirname(os.path.realpath(words[0]))  # as python SCRIPT has it
    sys.argv = words
    stand_in_for_produtil()
    script = sys.modules["__main__"] = ModuleType("__main__")  # runpy's would be gone before the handlers of atexit
    script.__file__ = os.path.abspath(words[0])
    with open(words[0], "rb") as file:
        code = compile(file.read(), script.__file__, "exec", dont_inherit=True)
    exec(code, vars(script))
    return 0


if __name__ == "__main__":
    raise SystemExit(_run_script(sys.argv[1:]))
