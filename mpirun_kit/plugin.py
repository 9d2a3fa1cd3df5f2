"""All that a plugin needs. The built-in ones use nothing else."""

from mpirun_kit.cluster.facts import Facts, Program, output_of
from mpirun_kit.cluster.libraries import MpiLibrary
from mpirun_kit.cluster.plugin_api.hookspecs import Event, hookimpl
from mpirun_kit.cluster.plugin_api.launcher import (
    Batch,
    BatchRunner,
    Detection,
    Enclosing,
    Launcher,
    Request,
    Sign,
    signal_described,
)
from mpirun_kit.cluster.plugin_api.line import Line
from mpirun_kit.cluster.plugin_api.registry import register
from mpirun_kit.cluster.plugin_api.scheduler import CARD_REQUESTS, Card, NodeUse, Reasoned, Route, Scheduler, child_of
from mpirun_kit.errors import MPIEnvironmentInvalid, Unsupported, term
from mpirun_kit.placement.allocation import MAX_NODES, Allocation, Host, count_from, expand_counts, expand_hosts
from mpirun_kit.placement.layout import Group, Layout
from mpirun_kit.units import clock_seconds
from mpirun_kit.watch.sampler import Sampler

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
    "Reasoned",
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
