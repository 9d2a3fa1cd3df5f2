"""One stage of a running command: its plan, its place in the job, and what became of its ranks."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from mpirun_kit.errors import MPIConfigError, SiteError, warn
from mpirun_kit.expr.runner import Stage
from mpirun_kit.launch.facts import output_of
from mpirun_kit.launch.layout import Layout
from mpirun_kit.launch.planner import plan_stage
from mpirun_kit.launch.planning.options import PlanOptions
from mpirun_kit.launch.registry import registry
from mpirun_kit.launch.runtime import sharing
from mpirun_kit.launch.runtime.account import account
from mpirun_kit.launch.runtime.commands import command_for, require_startable
from mpirun_kit.launch.runtime.inquiry import Inquiry
from mpirun_kit.launch.runtime.notices import subject
from mpirun_kit.launch.signs import Sign
from mpirun_kit.process import tree
from mpirun_kit.process.pipeline import Command


class StageRun:
    """It is planned as if it had the job to itself. ``shares`` says that ``claim`` may then move it."""

    def __init__(self, stage: Stage, options: PlanOptions, environ: Mapping[str, str], shares: bool) -> None:
        self.stage = stage
        self.environ = environ
        self._options = options._replace(lost_hosts=account.ask_scheduler) if shares else options
        self.plan = plan_stage(stage, self._options, environ)
        require_startable(stage, self.plan, environ, options.agents)
        layout = self.plan.details.layout
        self._batch = stage.job is not None and stage.job.ranks.check_serial()[0]
        self._shares = shares and layout is not None and not layout.allocation.imagined
        self.runs_users_ranks = layout is not None and not (self._batch or options.agents)
        self.inquiry: Inquiry | None = None
        self._place: sharing.Place | None = None

    def freeze(self, environ: Mapping[str, str]) -> None:
        """It will start later, when the script may be in another directory."""
        self.environ = environ
        self.stage = replace(self.stage, cwd=os.path.abspath(self.stage.cwd or "."))
        self.plan = replace(self.plan, cwd=self.stage.cwd)

    def claim(self, alone: bool, may_wait: bool) -> bool:
        """Hold its place in the account, if it needs one. False if it has to wait for room."""
        if self._shares:
            self._place = sharing.claim(self.plan, alone, self._batch, may_wait)
        return not self._shares or self._place is not None

    def settle(self) -> None:
        """Plan it for the place that ``claim`` found, and give the plan's warnings."""
        if self._place and (self._place.layout or (self._place.unpinned and self.plan.details.binding != "none")):
            self._move(self._place.layout or self.plan.details.layout, self._place.unpinned)
        if self._place and self._place.crowded:
            self.say_crowded("It starts as it would alone, and may share their cores or wait for them.")
        for warning in self.plan.warnings:
            warn(warning)

    def say_crowded(self, outcome: str) -> None:
        warn(
            f"Too little of the job is free for {subject(self.stage, 120)} beside the other launches and farms "
            f"of this script. {outcome} Let those end first, or ask for a larger job."
        )

    def _move(self, layout: Layout | None, unpinned: bool) -> None:
        options = self._options._replace(layout=layout, unpinned=unpinned, folder=self.plan.details.folder)
        try:
            moved = plan_stage(self.stage, options, self.environ)
        except (MPIConfigError, SiteError) as error:
            warn(f"{subject(self.stage, 120)} cannot be kept apart from other work in the job. {error}")
        else:
            earlier = self.plan.warnings if self.plan.details.binding == "none" else ()
            self.plan = replace(moved, warnings=tuple(dict.fromkeys((*earlier, *moved.warnings))))

    def command(self, on_failure: Callable[[StageRun, Sign], None]) -> Command:
        command = command_for(self.stage, self.plan, self.environ)
        if self.runs_users_ranks and command.refusal is None:
            self.inquiry = Inquiry(self.plan, self.environ, lambda sign: on_failure(self, sign))
            return command._replace(on_errors=self.inquiry.hear)
        return command

    def end_other_ranks(self, launcher: int) -> None:
        """Stop the launcher's process and those under it. The other stages of the pipeline read on to their end."""
        assert self.inquiry is not None
        self.inquiry.stop_listening()
        tree.stop(tree.new_token(), [launcher])

    def cancel(self, killed: Sequence[int] = ()) -> None:
        """Have the scheduler end ranks that have outlived their launcher. ``killed`` got no chance to ask for that."""
        details = self.plan.details
        if details.cancel:
            output_of(*details.cancel)
        for launcher in registry().launchers() if killed else ():
            if details.layout and launcher.scheduler == details.layout.allocation.scheduler:
                launcher.cancel_orphans(self.environ, killed)

    def release(self) -> None:
        if self._place is not None:
            self._place.release()
