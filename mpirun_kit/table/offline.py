"""Plans a table's jobs for a site as its file describes it, whatever job this process is in."""

import functools
from collections.abc import Mapping

from mpirun_kit.cluster.machine import Choice, Machine
from mpirun_kit.cluster.plugin_api.launcher import Request
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.cluster.sizing import NodeShape
from mpirun_kit.errors import MPIDisabled, SiteError
from mpirun_kit.expr.commands import Stage, Target
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.render import plan_launch
from mpirun_kit.placement.allocation import Allocation
from mpirun_kit.placement.counts import ranks_that_fit


class SitePlanner:
    """Where no site gives the size of a node, those of this job or this machine serve."""

    def __init__(self, target: Target, environ: Mapping[str, str]) -> None:
        self.machine = Machine.find(target, environ)
        self._allocations: dict[bool, Allocation] = {}

    @property
    def site_name(self) -> str:
        return self.machine.site.name or "none"

    @functools.cached_property
    def _choice(self) -> Choice:
        try:
            return self.machine.choose()
        except MPIDisabled:
            scheduler = self.machine.site.scheduler
            if own := [each for each in registry().launchers() if scheduler and each.scheduler == scheduler]:
                return Choice(own[0], "it is the scheduler's own", None)
            raise

    def _allocation(self, gpus: bool) -> Allocation:
        if gpus not in self._allocations:
            machine = self.machine
            shape = NodeShape.of(machine.site, machine.target, machine.environ, gpus)
            if shape.cores:
                found = shape.imagine(machine.site.scheduler or machine.job.scheduler, None)
            else:
                found = machine.allocation(gpus=gpus)
            if found.imagined and not found.counted:
                raise SiteError(f"The size of a node of the site {self.site_name} is not known. Give it 'cores'.")
            self._allocations[gpus] = found
        return self._allocations[gpus]

    def ranks_on_a_node(self, cpus: int, gpus: int, memory: int, on_gpu_nodes: bool) -> int:
        """How many such ranks fill one. A rank that fits on none counts as filling it, and its plan is refused."""
        host = self._allocation(on_gpu_nodes).hosts[0]
        return max(1, min(ranks_that_fit(host, cpus, gpus, memory), host.core_count // cpus))

    def plan(self, stage: Stage, gpus: bool) -> Plan:
        """No module is loaded, and no program is looked at."""
        request = Request(folder=".", allocation=self._allocation(gpus), is_offline=True)
        return plan_launch(stage, self.machine, self._choice, request)
