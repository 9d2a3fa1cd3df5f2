"""What a Python script reaches when a command runs it."""

import ast
import contextlib
import glob
import os
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mpirun_kit.farm.resume.own_modules import ModuleIndex, OwnModule
from mpirun_kit.farm.resume.reach import Reach
from mpirun_kit.farm.state.records import Stamp

_STARTERS = ("system", "run", "call", "check_call", "check_output", "Popen", "popen", "exe", "mpi")
_MAIN = ".__main__"


class PythonScript(NamedTuple):
    """``commands`` is shell text for those that it starts by a name that is written out."""

    digest: str
    parts: dict[str, Stamp]
    variables: tuple[str, ...]
    commands: str


def search_path(pythonpath: str, interpreter: str) -> list[str]:
    """With the packages of the interpreter's environment, and the folders that their ``.pth`` files add."""
    folders = [os.path.abspath(folder) for folder in pythonpath.split(os.pathsep) if folder]
    prefix = glob.escape(os.path.dirname(os.path.dirname(interpreter)))
    for packages in sorted(glob.glob(f"{prefix}/lib/python*/site-packages")) if os.path.isabs(interpreter) else ():
        folders.append(packages)
        for listing in sorted(glob.glob(f"{glob.escape(packages)}/*.pth")):
            with contextlib.suppress(OSError), open(listing, errors="replace") as file:
                folders += filter(os.path.isdir, (os.path.join(packages, line.strip()) for line in file))
    return folders


def of_script(path: str, search: list[str], home: str) -> PythonScript:
    script = OwnModule("__main__", path)
    folder = os.path.dirname(os.path.realpath(path))
    folders = [folder, *script.added_folders([folder, os.path.normpath(home)]), *search]
    return _reached(script.digest, script.reach, folders, [script])


def of_module(name: str, search: list[str]) -> PythonScript:
    """A name that ends in ``.__main__`` is run by ``python -m``, so the part under its main guard counts too."""
    module = name.removesuffix(_MAIN)
    start = frozenset({module, name})
    closure = ModuleIndex(search).closure(start)
    run = [each for each in closure.modules if each.name in start and not each.is_package] if module != name else []
    scripts = [OwnModule("__main__", each.path, package=each.package) for each in run]
    found = _reached("", start.union(*(script.reach for script in scripts)), search, scripts)
    found.parts.update((f"the module {each.name}", (script.digest,)) for each, script in zip(run, scripts, strict=True))
    return found


def _reached(digest: str, start: Reach, folders: list[str], scripts: Sequence[OwnModule]) -> PythonScript:
    closure = ModuleIndex(folders).closure(start)
    commands = (text for module in (*scripts, *closure.modules) for text in _commands(module.tree))
    return PythonScript(digest, dict(closure.parts), closure.variables, "\n".join(dict.fromkeys(commands)))


def _commands(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if not isinstance(node, ast.Call) or not node.args:
            continue
        if getattr(node.func, "attr", getattr(node.func, "id", "")) not in _STARTERS:
            continue
        if isinstance(first := node.args[0], (ast.List, ast.Tuple)):
            yield shlex.join(map(_text, first.elts))
        else:  # in a shell of its own, since it may not be whole
            yield shlex.join(["sh", "-c", _text(first)])


def _text(node: ast.expr) -> str:
    """With a word that names no file in place of what is computed."""
    if isinstance(node, ast.Constant):
        return str(node.value)
    if isinstance(node, ast.JoinedStr):
        return "".join(map(_text, node.values))
    return "python" if getattr(node, "attr", "") == "executable" else "_"
