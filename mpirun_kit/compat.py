"""Makes produtil's launching modules resolve to the kit."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from types import ModuleType

import mpirun_kit
from mpirun_kit import mpiprog, prog
from mpirun_kit.errors import MpirunKitError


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
    sys.modules.update({f"produtil.{name}": module for name, module in ours.items()})
    if "produtil" not in sys.modules and importlib.util.find_spec("produtil") is None:
        sys.modules["produtil"] = ModuleType("produtil", "A stand-in that holds only run, prog and mpiprog.")
        sys.modules["produtil"].__path__ = []
    vars(importlib.import_module("produtil")).update(ours)
