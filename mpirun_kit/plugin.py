"""All that a plugin needs. The built-in launchers use nothing else."""

from mpirun_kit.errors import Unsupported
from mpirun_kit.launch.allocation import Allocation, Host
from mpirun_kit.launch.facts import Facts, Program
from mpirun_kit.launch.hookspecs import Event, hookimpl
from mpirun_kit.launch.launcher import Batch, BatchRunner, Detection, Launcher, Request
from mpirun_kit.launch.layout import Group, Layout
from mpirun_kit.launch.line import Line
from mpirun_kit.launch.registry import register
from mpirun_kit.process.usage import Sampler

__all__ = [
    "Allocation",
    "Batch",
    "BatchRunner",
    "Detection",
    "Event",
    "Facts",
    "Group",
    "Host",
    "Launcher",
    "Layout",
    "Line",
    "Program",
    "Request",
    "Sampler",
    "Unsupported",
    "hookimpl",
    "register",
]
