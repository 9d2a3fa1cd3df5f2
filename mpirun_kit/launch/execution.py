"""The handle of a command that runs in the background."""

from __future__ import annotations

from mpirun_kit.expr.secrets import shown
from mpirun_kit.launch.runtime.supervisor import Supervisor, wait_for_all
from mpirun_kit.units import brief, ending


class Execution:
    """A started command. ``runbg`` returns one."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    @property
    def returncode(self) -> int | None:
        """The status, or None while it runs."""
        return self._supervisor.returncode

    def poll(self) -> int | None:
        """The status, or None while it runs."""
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        """Wait for the end and return the status, or None if ``timeout`` seconds pass first.

        Raises ``CommandTimeout`` or ``JobHung`` if the command's own limit or watch stopped it.
        """
        if wait_for_all([self._supervisor], timeout) and (failure := self._supervisor.failure(None)):
            raise failure
        return self.returncode

    def terminate(self) -> None:
        """Stop the command and all that it started, and wait until they are gone."""
        self._supervisor.terminate()

    def __enter__(self) -> Execution:
        return self

    def __exit__(self, *exception: object) -> None:
        self.terminate()

    def __repr__(self) -> str:
        state = "running" if self.returncode is None else ending(self.returncode)
        return f"<{brief(shown(self._supervisor.runner))}: {state}>"


def wait_for(executions: list[Execution], timeout: float | str | None) -> bool:
    return wait_for_all([execution._supervisor for execution in executions], timeout)  # noqa: SLF001
