"""The user's own modules, as the script imported them: their source, their digests and all that they reach."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from mpirun_kit.errors import InvalidValue
from mpirun_kit.farm.functions import digests, reach
from mpirun_kit.farm.functions.reach import Reach
from mpirun_kit.farm.observing import stamps
from mpirun_kit.farm.observing.stamps import StampReader
from mpirun_kit.farm.wire.blobs import text_digest
from mpirun_kit.farm.wire.messages import ModuleSource, Stamp
from mpirun_kit.process import proc_table

_MAIN_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_BINDING = (ast.Assign, ast.AnnAssign, ast.Import, ast.ImportFrom, ast.Pass)


class OwnModule:
    """One file of Python, as it was when this was made."""

    def __init__(self, name: str, path: str) -> None:
        self.name = name
        self.path = path
        self.package = name if os.path.basename(path) == "__init__.py" else name.rpartition(".")[0]
        with open(path, "rb") as file:
            self.text = file.read()
            self.modified = os.fstat(file.fileno()).st_mtime

    @functools.cached_property
    def tree(self) -> ast.Module:
        """Its syntax, without docstrings and the part that runs only as a script. Empty, if it is not valid Python."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(self.text, self.path)
        except (SyntaxError, ValueError):
            return ast.Module([], [])
        if self.name != "__main__":
            tree.body = [step for each in tree.body for step in (each.orelse if _is_main_guard(each) else [each])]  # type: ignore[attr-defined]
        for node in ast.walk(tree):
            if isinstance(node, _DOCUMENTED) and ast.get_docstring(node, clean=False) is not None:
                node.body = node.body[1:] or [ast.copy_location(ast.Pass(), node.body[0])]
        return tree

    @functools.cached_property
    def digest(self) -> str:
        with contextlib.suppress(RecursionError):
            if self.tree.body:
                return text_digest(ast.dump(self.tree))
        return text_digest(self.text.strip())

    def digest_of(self, reached: set[int | str]) -> str:
        """A digest of the definitions that have these lines or names, and of all that it does besides binding names."""
        actions = [step for step in self.tree.body if not isinstance(step, (*_DOCUMENTED, *_BINDING))]
        reached = reached | {node.id for step in actions for node in ast.walk(step) if isinstance(node, ast.Name)}

        def is_reached(step: Any) -> bool:
            first = min(each.lineno for each in (step, *step.decorator_list))
            return step.name in reached or not reached.isdisjoint(range(first, step.end_lineno + 1))

        definitions = [step for step in self.tree.body if isinstance(step, _DOCUMENTED) and is_reached(step)]
        with contextlib.suppress(RecursionError):
            return text_digest("".join([*map(self._dump, actions), *sorted(map(self._dump, definitions))]))
        return self.digest

    @functools.cached_property
    def findable(self) -> list[str]:
        """Its classes and decorated functions, which data or a library's registry can lead to without their names."""
        definitions = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
        steps = [step for step in self.tree.body if isinstance(step, definitions)]
        return [step.name for step in steps if step.decorator_list or isinstance(step, ast.ClassDef)]

    _dump = staticmethod(functools.lru_cache(maxsize=4096)(ast.dump))

    def _compiled(self, source: ast.Module | bytes) -> CodeType:
        with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return compile(source, self.path, "exec", dont_inherit=True)
        return compile("", self.path, "exec")

    @functools.cached_property
    def reach(self) -> Reach:
        return reach.of_code(self._compiled(self.tree), self.package)

    @functools.cached_property
    def optional_imports(self) -> set[str]:
        """The modules that it imports in a ``try``, and so may do without."""
        steps = [step for node in ast.walk(self.tree) if isinstance(node, ast.Try) for step in node.body]
        plain = {alias.name for step in steps if isinstance(step, ast.Import) for alias in step.names}
        return plain | {step.module or "" for step in steps if isinstance(step, ast.ImportFrom) and not step.level}

    @functools.cached_property
    def _codes(self) -> frozenset[CodeType]:
        return frozenset(_nested(self._compiled(self.text)))

    @functools.cached_property
    def _code_digests(self) -> set[bytes | None]:
        return set(map(digests.digest, self._codes))

    def defines(self, code: CodeType) -> bool:
        """Whether importing this source gives such code. Another loader than Python's may change it as it likes."""
        is_plain = type(getattr(sys.modules.get(self.name), "__loader__", None)) is importlib.machinery.SourceFileLoader
        return not is_plain or code in self._codes or digests.digest(code) in self._code_digests

    @functools.cached_property
    def is_as_imported(self) -> bool:
        """False if the file was edited between the script's import of it and the kit's first look."""
        if self.name not in sys.modules or self.modified < _start_of_process():
            return True
        codes = (each.__code__ for each in _functions_of(sys.modules[self.name]))
        return all(self.defines(code) for code in codes if code.co_filename == self.path)


def _is_main_guard(step: ast.stmt) -> bool:
    return isinstance(step, ast.If) and ast.unparse(step.test) in _MAIN_GUARDS


def _nested(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            yield from _nested(inner)


def _functions_of(module: Any) -> Iterator[FunctionType]:
    for value in list(vars(module).values()):
        members = vars(value).values() if isinstance(value, type) else (value,)
        yield from (member for member in members if type(member) is FunctionType)


@functools.cache
def _start_of_process() -> float:
    process = proc_table.find(os.getpid())
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - (process.birth if process else 0) / proc_table.TICKS_A_SECOND
    return time.time() - age


# Each module of this process that has been looked at, with its spec, which a reload replaces.
_loaded: dict[str, tuple[object, OwnModule | None]] = {}


def note_loaded() -> dict[str, OwnModule]:
    """Read the own modules that have been imported since the last call, and return all of them."""
    own = {}
    for name, module in sys.modules.copy().items():
        spec = _spec_of(module)
        if name not in _loaded or _loaded[name][0] is not spec:
            _loaded[name] = (
                spec,
                _read_if_own(name, getattr(spec, "origin", None) if spec and spec.name == name else None),
            )
        if (found := _loaded[name][1]) is not None:
            own[name] = found
    return own


def _spec_of(module: object) -> Any:
    """Read a module's spec without asking the module, which would load itself if it were lazy."""
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(module, "__dict__").get("__spec__")
    return None


def _read_if_own(name: str, path: object) -> OwnModule | None:
    if not isinstance(path, str) or not path.endswith(".py"):
        return None
    if stamps.is_ignored(name, path) or stamps.is_installed(name, path):
        return None
    try:
        return OwnModule(name, path)
    except OSError:
        return None


@functools.cache
def main_script() -> OwnModule | None:
    try:
        return OwnModule("__main__", vars(sys.modules["__main__"]).get("__file__") or "")
    except OSError:
        return None


class Closure(NamedTuple):
    """All that some code reaches. ``parts`` are those of a fingerprint, for its packages and compiled modules."""

    modules: tuple[OwnModule, ...]
    variables: tuple[str, ...]
    parts: dict[str, Stamp]

    @property
    def sources(self) -> dict[str, Stamp]:
        return {f"the module {module.name}": (module.digest,) for module in self.modules}


class ModuleIndex:
    """Finds modules without importing them, and examines each once."""

    def __init__(self) -> None:
        self._own: dict[str, OwnModule] = {}
        self._specs: dict[str, importlib.machinery.ModuleSpec | None] = {}
        self._closures: dict[Reach, Closure] = {}
        self._stamps = StampReader()
        self.unsent: list[OwnModule] = []
        self._module_count = 0
        self._is_reloading = False
        self.reloads = 0  # how often sources have been sent that replace earlier ones

    @property
    def own(self) -> Iterable[OwnModule]:
        return self._own.values()

    def refresh(self, is_thorough: bool) -> None:
        """Take in the modules that the script has imported meanwhile. Only a thorough look finds a reload."""
        if is_thorough or len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            new = [module for name, module in note_loaded().items() if self._own.get(name) is not module]
            for module in new:
                self._add(module)
            if new:
                self._closures.clear()
                self._specs.clear()

    def read_again(self, replaced: Iterable[tuple[OwnModule, CodeType]]) -> bool:
        """Forget each module whose replaced code is its file's, as after an autoreload. Return whether any is."""
        now = ((old.name, _read_if_own(old.name, old.path), code) for old, code in replaced)
        edited = [name for name, new, code in now if new is not None and new.defines(code)]
        for name in edited:
            _loaded.pop(name, None)
        return bool(edited)

    def _add(self, module: OwnModule) -> None:
        old = self._own.get(module.name)
        self._own[module.name] = module
        if old is not None and old.text == module.text:
            return
        self._is_reloading |= old is not None
        self.unsent.append(module)

    def take_unsent(self) -> dict[str, ModuleSource]:
        """The sources that workers do not yet have."""
        new, self.unsent = self.unsent, []
        self.reloads, self._is_reloading = self.reloads + self._is_reloading, False
        return {module.name: (module.path, module.text) for module in new}

    def closure(self, start: Reach) -> Closure:
        if start not in self._closures:
            self._closures[start] = self._closure(start)
        return self._closures[start]

    def _closure(self, start: Reach) -> Closure:
        names, todo = set(start), sorted(start)
        modules: list[OwnModule] = []
        parts: dict[str, Stamp] = {}
        while todo:
            more = self._visit(todo.pop(), modules, parts)
            if not todo:
                more = {*more, *self._submodules(names)}
            todo += sorted(set(more) - names)
            names.update(more)
        return Closure(tuple(modules), reach.variables_in(names), parts)

    def _submodules(self, names: set[str]) -> Iterator[str]:
        """The modules that the code may get at as attributes of a package, or import by a name that it completes."""
        for start in [name[1:] for name in names if name.startswith(reach.ANY_MODULE) and name[1:]]:
            package, _, first_letters = start.rpartition(".")
            folders = getattr(self._spec(package), "submodule_search_locations", None) if package else sys.path[:1]
            found = (each.name for each in pkgutil.iter_modules(folders or []) if each.name.startswith(first_letters))
            yield from (start.removesuffix(first_letters) + name for name in found)
        for name in self._own:
            package, dot, last = name.rpartition(".")
            if reach.ANY_MODULE in names or (dot and package in names and reach.ATTRIBUTE + last in names):
                yield name

    def _visit(self, name: str, modules: list[OwnModule], parts: dict[str, Stamp]) -> Iterable[str]:
        """Add one name's part, and return the names that it reaches."""
        if name[0] in reach.MARKS:
            return ()
        package = name.rpartition(".")[0]
        above = [package] if package else []
        path = self._own[name].path if name in self._own else getattr(self._spec(name), "origin", None)
        if not path or os.sep not in path or stamps.is_ignored(name, path):
            return above
        if name not in self._own and stamps.is_installed(name, path):
            parts[f"the package {name.partition('.')[0]}"] = (stamps.package_version(name, path),)
            return ()
        if name not in self._own and (found := _read_if_own(name, path)):
            self._add(found)
        if (module := self._own.get(name)) is None:  # it is compiled, as by f2py
            state = self._stamps.state(path)
            parts[f"the module {name}"] = state.stamp if state else ("",)
            return above
        if not module.is_as_imported:
            raise InvalidValue(
                f"{path} has been edited since the script imported it, so tasks would not run the script's code. "
                "Run the script again, or reload the module."
            )
        modules.append(module)
        parts.update((f"the module {each}", ("",)) for each in sorted(module.optional_imports) if not self._spec(each))
        return [*above, *module.reach]

    def _spec(self, name: str) -> Any:
        if name not in self._specs:
            self._specs[name] = self._find(name)
        return self._specs[name]

    def _find(self, name: str) -> Any:
        if name in sys.modules:
            return _spec_of(sys.modules[name])
        package = name.rpartition(".")[0]
        try:
            if package:
                folders = getattr(self._spec(package), "submodule_search_locations", None)
                return importlib.machinery.PathFinder.find_spec(name, list(folders)) if folders else None
            return importlib.util.find_spec(name)
        except (ImportError, ValueError, KeyError):
            return None
