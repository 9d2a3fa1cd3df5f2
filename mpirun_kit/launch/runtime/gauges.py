"""Connects a watch to the reporters of a launch that runs on a scheduler's nodes."""

from __future__ import annotations

from collections.abc import Sequence

from mpirun_kit.launch.plan import Plan
from mpirun_kit.process.reporter import Reports
from mpirun_kit.process.usage import Sampler
from mpirun_kit.process.watch import Watch


def reporting_hosts(planned: Plan) -> list[str]:
    """The hosts that will report. There are none when the ranks are the launcher's own descendants."""
    layout = planned.details.layout
    return [] if layout is None or layout.allocation.local else [host.name for host, _ in layout.hosts]


def gauge_for(planned: Plan, watch: Watch, samplers: Sequence[Sampler]) -> Reports | None:
    """Call it once the plan's files are written."""
    if not (hosts := reporting_hosts(planned)):
        return None
    reports = Reports(planned.details.folder, hosts)
    reports.prepare(watch.patience, samplers)
    return reports
