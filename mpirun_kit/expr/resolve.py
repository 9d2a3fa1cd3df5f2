"""The one place where an expression asks for a plan.

``mpirun(...)`` has no words until it is planned, yet it offers ``args()`` and ``to_shell()``. The package's
``__init__`` supplies the planner, so that this layer need not import the one above it.
"""

from __future__ import annotations

TYPE_CHECKING = False  # every rank imports this module, and typing is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

planner: Callable[[Any], Any]
