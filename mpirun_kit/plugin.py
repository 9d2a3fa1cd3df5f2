"""All that a plugin needs. The built-in ones use nothing else."""

from mpirun_kit.errors import MPIEnvironmentInvalid, Unsupported
from mpirun_kit.launch.allocation import Allocation, Host, count_from
from mpirun_kit.launch.facts import Facts, Program, output_of
from mpirun_kit.launch.hookspecs import Event, hookimpl
from mpirun_kit.launch.launcher import Batch, BatchRunner, Detection, Enclosing, Launcher, Request
from mpirun_kit.launch.layout import Group, Layout
from mpirun_kit.launch.libraries import MpiLibrary
from mpirun_kit.launch.line import Line
from mpirun_kit.launch.machine.hostlist import MAX_NODES, expand_counts, expand_hosts
from mpirun_kit.launch.registry import register
from mpirun_kit.launch.scheduler import CARD_REQUESTS, Card, NodeUse, Route, Scheduler, child_of
from mpirun_kit.launch.signs import Sign, signal_described
from mpirun_kit.process.usage import Sampler
from mpirun_kit.terms import term
from mpirun_kit.units import clock_seconds

__all__ = [
    "CARD_REQUESTS",
    "MAX_NODES",
    "Allocation",
    "Batch",
    "BatchRunner",
    "Card",
    "Detection",
    "Enclosing",
    "Event",
    "Facts",
    "Group",
    "Host",
    "Launcher",
    "Layout",
    "Line",
    "MPIEnvironmentInvalid",
    "MpiLibrary",
    "NodeUse",
    "Program",
    "Request",
    "Route",
    "Sampler",
    "Scheduler",
    "Sign",
    "Unsupported",
    "child_of",
    "clock_seconds",
    "count_from",
    "expand_counts",
    "expand_hosts",
    "hookimpl",
    "output_of",
    "register",
    "signal_described",
    "term",
]
