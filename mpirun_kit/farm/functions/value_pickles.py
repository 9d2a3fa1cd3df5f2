"""How a value of one of the user's modules travels, so that it still holds the module's other objects in a worker."""

import importlib
import io
import pickle
import re
from collections.abc import Mapping
from typing import Any

from mpirun_kit.farm.functions import pickles
from mpirun_kit.farm.wire import blobs
from mpirun_kit.farm.wire.blobs import Packed

Step = str | tuple[Any]
Place = tuple[str, tuple[Step, ...]]
# Steps that are no plain attribute: a cached function's result, a class's subclasses, and singledispatch's handlers.
RESULT, SUBCLASSES, REGISTRY = "()", "__subclasses_of_the_script__", "registry"
_GENERATORS = ("Random", "RandomState", "Generator")


def value_at(owner: Any, step: Step) -> Any:
    """Take one step of a path. A class gives its own member, and not what that would bind to."""
    if isinstance(step, tuple):
        return owner[step[0]]
    if step == RESULT:
        return owner()
    return vars(owner)[step] if isinstance(owner, type) else getattr(owner, step)


def is_unseeded_generator(value: Any) -> bool:
    """Whether it is a generator that each worker needs its own of. Only numpy's newer kind can show a seed."""
    kind = type(value)
    if kind.__name__ not in _GENERATORS or not kind.__module__.startswith(("random", "numpy.")):
        return False
    entropy = getattr(getattr(getattr(value, "bit_generator", None), "seed_seq", None), "entropy", None)
    return entropy is None or (isinstance(entropy, int) and entropy >> 64 > 0)


def description(value: Any, is_exact: bool) -> str:
    """Describe what cannot be sent, to compare it with a worker's own."""
    shown = re.sub(r"(0x|handle )[0-9a-fA-F]+|(un)?locked", "", repr(value)) if is_exact else ""
    return f"{type(value).__qualname__} {shown}"


def stand_in(value: Any, is_exact: bool) -> tuple[str, Packed]:
    """Its description, and a pickle if a worker that has no such thing can be given a copy after all."""
    if is_unseeded_generator(value):
        return description(value, False), pickles.pack_argument(value)
    return description(value, is_exact), b""


def pack_value(homes: Mapping[int, Place], held: set[Place], value: Any) -> Packed:
    """Pickle a value. An object whose id is in ``homes`` is written as its place, which is also put in ``held``."""

    class Pickler(pickles.Pickler):
        """Writes a place for such an object."""

        def persistent_id(self, part: Any) -> Place | None:
            if (place := homes.get(id(part))) is not None:
                held.add(place)
            elif type(part).__name__ == "memmap" or type(part).__module__ == "ctypes" or is_unseeded_generator(part):
                raise pickle.PicklingError("it belongs to one process")
            return place

    file = blobs.Writer()
    Pickler(file, 5).dump(value)
    return file.result()


def unpack_value(packed: Packed, module: str) -> Any:
    class Unpickler(pickle.Unpickler):
        """Finds those objects again. Release 0.2.0 stored only a name, of the same module."""

        def persistent_load(self, place: Place | str) -> Any:
            home, (name,) = (module, (place,)) if isinstance(place, str) else place
            return value_at(importlib.import_module(home), name)

    return Unpickler(io.BytesIO(blobs.as_bytes(packed))).load()
