"""Makes a worker import the user's own modules as the script did, and with the settings that it gave them."""

import copy
import importlib.machinery
import importlib.util
import os
import sys
from types import CodeType, ModuleType
from typing import Any

from mpirun_kit.farm.resume.digests import digest
from mpirun_kit.farm.wire.messages import IN_PLACE, ModuleSettings, ModuleSource
from mpirun_kit.farm.wire.setting_pickles import CONTAINERS, can_be_filled, unpack

_ABSENT = object()


class ScriptModules:
    """A finder for ``sys.meta_path``, which knows the script's copy of each source."""

    def __init__(self) -> None:
        self.sources: dict[str, ModuleSource] = {}
        self.settings: ModuleSettings = ()
        self._originals: dict[tuple[str, str], Any] = {}  # what the settings in force have replaced
        self._from_setup: set[tuple[str, str]] = set()

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in self.sources:
            return None
        path, text = self.sources[name]
        return importlib.util.spec_from_file_location(name, path, loader=_Loader(name, path, text, self))

    def use(self, settings: ModuleSettings) -> None:
        """Put these in place of the settings in force."""
        before, self.settings = set(self.settings), settings
        for module, name, _ in before.difference(settings):
            if (module, name) in self._originals and (module, name) not in self._from_setup:
                _assign(sys.modules[module], name, self._originals.pop((module, name)))
        for module, name, value in settings:
            if module in sys.modules and (module, name, value) not in before:
                self._set(sys.modules[module], name, value)

    def configure(self, module: ModuleType) -> None:
        """It has just been imported."""
        for owner, name, value in self.settings:
            if owner == module.__name__:
                self._set(module, name, value)

    def keep_what_setup_changed(self) -> None:
        for module, name, value in self.settings:
            found = sys.modules.get(module)
            if found is not None and digest(_value(found, name)) != digest(unpack(value, found)):
                self._from_setup.add((module, name))

    def _set(self, module: ModuleType, name: str, value: bytes) -> None:
        if (module.__name__, name) not in self._from_setup:
            original, new = _value(module, name), unpack(value, module)
            if (module.__name__, name) not in self._originals:
                self._originals[module.__name__, name] = copy.copy(original) if _fills(module, name, new) else original
            _assign(module, name, new)


def _place(module: ModuleType, name: str) -> tuple[Any, str]:
    """A name with a dot is an attribute of one of the module's classes."""
    kind, _, attribute = name.removesuffix(IN_PLACE).rpartition(".")
    return vars(module)[kind] if kind else module, attribute


def _value(module: ModuleType, name: str) -> Any:
    owner, attribute = _place(module, name)
    return vars(owner).get(attribute, _ABSENT)


def _fills(module: ModuleType, name: str, value: Any) -> bool:
    """Whether the module's object takes the value in place, since other modules may have imported it by name."""
    present = _value(module, name)
    kind: Any = type(value)
    if type(present) is not kind or present is value:
        return False
    if not name.endswith(IN_PLACE):
        return kind in CONTAINERS and sum(each is present for each in vars(module).values()) == 1
    if kind.__name__ == "ndarray":
        return bool(present.flags.writeable and (present.shape, present.dtype) == (value.shape, value.dtype))
    return can_be_filled(value)


def _assign(module: ModuleType, name: str, value: Any) -> None:
    present = _value(module, name)
    if value is _ABSENT:
        if present is not _ABSENT:
            delattr(*_place(module, name))
    elif not _fills(module, name, value):
        setattr(*_place(module, name), value)
    elif type(value).__name__ == "ndarray":
        present[...] = value
    else:
        if type(value) not in CONTAINERS:
            present, value = vars(present), vars(value)
        present.clear()
        (present.extend if type(value) is list else present.update)(value)


class _Loader(importlib.machinery.SourceFileLoader):
    """Runs the script's copy of a source, whatever its file holds by now."""

    def __init__(self, name: str, path: str, text: bytes, modules: ScriptModules) -> None:
        super().__init__(name, path)
        self._text = text
        self._modules = modules

    def get_code(self, fullname: str) -> CodeType | None:
        if self._has_fresh_bytecode():
            return super().get_code(fullname)
        return compile(self._text, self.path, "exec", dont_inherit=True)

    def _has_fresh_bytecode(self) -> bool:
        """Python would trust bytecode from the same second as an edit."""
        try:
            age = os.path.getmtime(importlib.util.cache_from_source(self.path)) - os.path.getmtime(self.path)
            return age > 1 and self.get_data(self.path) == self._text
        except OSError:
            return False

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self._modules.configure(module)
