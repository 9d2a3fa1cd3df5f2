"""Describes the kit's public surface as data. Run as a script, it prints that as JSON."""

import importlib
import inspect
import json
import re
import subprocess
import sys

MODULES = ("mpirun_kit", "mpirun_kit.farm", "mpirun_kit.plugin", "mpirun_kit.prog", "mpirun_kit.mpiprog")
# Public calls return these, or hand them to a plugin.
HANDED_OUT = (
    "mpirun_kit.farm.actors.ActorRef",
    "mpirun_kit.farm.context.Current",
    "mpirun_kit.farm.lines.Failure",
    "mpirun_kit.farm.lines.Summary",
    "mpirun_kit.launch.checking.Check",
    "mpirun_kit.launch.execution.Execution",
    "mpirun_kit.launch.implementation.Implementation",
    "mpirun_kit.launch.plan.Plan",
    "mpirun_kit.launch.site.Site",
)
COMMANDS = ("run", "plan", "check", "info", "farm", "status", "report")


def parameters(function):
    """Each parameter as ``name:kind``, with ``=`` behind one that may be left out."""
    found = inspect.signature(function).parameters.values()
    return [f"{p.name}:{p.kind.name}{'' if p.default is p.empty else '='}" for p in found if p.name[0] != "_"]


def members(kind, constructed):
    names = [name for name in dir(kind) if name[0] != "_" or (name == "__init__" and constructed)]
    names += [name for name in getattr(kind, "__dataclass_fields__", ()) if name[0] != "_"]
    inherited = dir(BaseException) + dir(OSError)
    for name in names:
        member = getattr(kind, name, None)
        if name == "__init__" and issubclass(kind, tuple):
            yield name, ["self:POSITIONAL_OR_KEYWORD", *parameters(kind)]
            continue
        if inspect.isfunction(member):
            yield name, parameters(member)
        elif name not in inherited:
            yield name, []


def describe():
    """``homes`` gives the module that defines each name, ``signatures`` what each takes, and ``flags`` the options."""
    exported = [f"{module}.{name}" for module in MODULES for name in importlib.import_module(module).__all__]
    homes, signatures = {}, {}
    for path in (*exported, *HANDED_OUT):
        module, _, name = path.rpartition(".")
        value = getattr(importlib.import_module(module), name)
        homes[path] = getattr(value, "__module__", "")
        if inspect.isclass(value):
            own = members(value, constructed=path in exported)
            signatures |= {f"{value.__name__}.{member}": taken for member, taken in own}
        elif inspect.isfunction(value):
            signatures[path] = parameters(value)
    flags = {}
    for command in COMMANDS:
        text = subprocess.check_output([sys.executable, "-m", "mpirun_kit", command, "--help"], text=True, timeout=60)
        flags[command] = sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text)))
    return {"homes": homes, "signatures": signatures, "flags": flags}


if __name__ == "__main__":
    sections = (
        f'"{title}": {{\n' + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(rows.items())) + "\n}"
        for title, rows in describe().items()
    )
    print("{" + ",\n".join(sections) + "}")
