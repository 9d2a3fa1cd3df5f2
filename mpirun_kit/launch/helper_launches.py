"""Small launches of the kit's own, with one rank on each node, and the search for the nodes that answer them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, TypeVar

from mpirun_kit.cluster.plugin_api.launcher import Request
from mpirun_kit.expr.build import mpi, mpirun
from mpirun_kit.expr.commands import Runner, Target
from mpirun_kit.placement.allocation import Allocation, Host, Pool

ANSWER_WITHIN = 20.0  # seconds
AT_ONCE = 32
T = TypeVar("T")


class HelperLaunch(NamedTuple):
    """A launch of the kit's own, ready for a supervisor."""

    runner: Runner
    request: Request


def on_each_host(
    words: Sequence[str], hosts: Sequence[Host], allocation: Allocation, target: Target, is_independent: bool = False
) -> HelperLaunch:
    """Its ranks are unpinned, and run beside whatever else is on the nodes. Independent ones outlive each other."""
    share = tuple(Host(host.name, 1, None, 0, host.component, Pool(0, (), ())) for host in hosts)
    request = Request(allocation=replace(allocation, hosts=share), agents=True, is_independent=is_independent)
    return HelperLaunch(mpirun(mpi(list(words)) * len(hosts), mpiimpl=target), request)


def silent_among(nodes: Sequence[T], problem: Callable[[Sequence[T]], str]) -> dict[T, str]:
    """Each node that cannot be reached, and why. ``problem`` probes some, and gives nothing if all answer."""
    silent, suspects = {}, [nodes]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        while suspects:
            size = -(-max(map(len, suspects)) // AT_ONCE)
            groups = [each[start : start + size] for each in suspects for start in range(0, len(each), size)]
            failed = [(group, why) for group, why in zip(groups, pool.map(problem, groups), strict=True) if why]
            silent.update({group[0]: why for group, why in failed if len(group) == 1})
            suspects = [group for group, _ in failed if len(group) > 1]
    return silent
