"""Pickles the value of a module's setting so that its references to the module's other objects hold in a worker."""

import io
import pickle
from collections.abc import Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

from mpirun_kit.farm.wire import pickles

CONTAINERS = (dict, list, set)


def can_be_filled(value: Any) -> bool:
    """Whether an object can take another's state in place."""
    kind = type(value)
    is_ordinary = all(getattr(kind, method) is getattr(object, method) for method in ("__new__", "__setattr__"))
    is_record = kind is SimpleNamespace or (is_ordinary and hasattr(value, "__dict__"))
    return is_record or kind in CONTAINERS or kind.__name__ == "ndarray"


def pack(value: Any, names: Mapping[int, str]) -> tuple[bytes, set[str]]:
    """``names`` has the module's other objects by their ids. Return the pickle, and the names that it holds."""
    held: set[str] = set()

    class Pickler(pickles.Pickler):
        """Writes a name in place of such an object."""

        def persistent_id(self, part: Any) -> str | None:
            if (name := names.get(id(part))) is not None:
                held.add(name)
            return name

    file = io.BytesIO()
    Pickler(file, 5).dump(value)
    return file.getvalue(), held


def unpack(packed: bytes, module: ModuleType) -> Any:
    class Unpickler(pickle.Unpickler):
        """Finds those objects again."""

        def persistent_load(self, name: str) -> Any:
            return vars(module)[name]

    return Unpickler(io.BytesIO(packed)).load()
