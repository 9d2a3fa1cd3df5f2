"""Suites for pytest that the author of a plugin subclasses. The built-in launchers and schedulers pass them too.

A subclass's name must start with ``Test``. Its plugin must be installed, or registered before the tests run.
"""

import contextlib
import glob
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.cluster.plugin_api.scheduler import Scheduler
from mpirun_kit.errors import CommandTimeout, ExitStatusException, MPITooManyRanks, Unsupported
from mpirun_kit.expr.build import mpi, mpirun, openmp
from mpirun_kit.expr.commands import Runner
from mpirun_kit.expr.ranks import MPIRanks
from mpirun_kit.launch.api import checkrun, runstr
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.resolve import plan
from mpirun_kit.process.variables import is_listed

__all__ = ["LauncherSuite", "SchedulerSuite"]

_TIMEOUT = 100  # seconds for a launch
_ATM = mpi("atm")
_OCN = mpi("ocn")
# For each request, a launch that makes it and one that does not.
_LAUNCHES: Mapping[str, tuple[MPIRanks | Runner, MPIRanks | Runner]] = {
    "ranks": (_ATM * 4, _ATM * 3),
    "several programs": (_ATM * 2 + _OCN * 2, _ATM * 4),
    "ranks on each node": (_ATM.rpn(2) * 4, _ATM.rpn(4) * 4),
    "threads": (openmp(_ATM, 2) * 2, _ATM * 2),
    "threads of one program": (_ATM + openmp(_OCN, 2), _ATM + _OCN),
    "CPUs": (_ATM.cpus(2) * 2, _ATM * 2),
    "GPUs": (_ATM.gpus(1) * 2, _ATM * 2),
    "memory": (_ATM.memory("6G") * 2, _ATM * 2),
    "a variable": (_ATM.env(CASE="a") + _OCN, _ATM + _OCN),
    "a directory": (_ATM.cd("run") + _OCN, _ATM + _OCN),
    "local options": (_ATM.addlocalopts("--made-up"), _ATM),
    "turbo": (_ATM.turbo(), _ATM),
    "labels": (mpirun(_ATM, label_io=True), _ATM),
}
# For each request, a launch and the options of its card.
_CARDS: Mapping[str, tuple[MPIRanks, Mapping[str, Any]]] = {
    "time": (_ATM, {"time": "2h"}),
    "account": (_ATM, {"account": "physics"}),
    "queue": (_ATM, {"queue": "urgent"}),
    "name": (_ATM, {"name": "forecast"}),
    "qos": (_ATM, {"qos": "debug"}),
    "directives": (_ATM, {"directives": ["--made-up"]}),
    "exclusive": (_ATM, {"exclusive": True}),
    "shared": (_ATM * 8, {"exclusive": False}),
    "nodes": (_ATM * 9, {}),
    "GPUs": (_ATM.gpus(1), {}),
    "memory": (_ATM.memory("2G"), {}),
}
_HARD_WORDS = ["two words", "it's", '"', "$HOME", "`id`", "*", ":", "100%", "-n", "--", "", "é"]


def _write_site(scheduler: str) -> str:
    """Nodes of 8 cores, 4 GPUs and 8 GB."""
    Path("suite.yaml").write_text(f"scheduler: {scheduler or 'local'}\ncores: 8\ngpus: 4\nmemory: 8G\n")
    return os.path.abspath("suite.yaml")


class _Suite:
    """What the suites for launchers and for schedulers share."""

    @pytest.fixture(autouse=True)
    def _in_empty_folder(self, tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.chdir(tmp_path_factory.mktemp("suite"))
        monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


class LauncherSuite(_Suite):
    """Set ``launcher`` to its name. The tests that launch are skipped where it cannot run, as outside its jobs."""

    launcher: str

    def _planned(self, job: MPIRanks | Runner) -> str:
        site = _write_site(registry().launcher(self.launcher).scheduler)
        planned = plan(job, site=site, launcher=self.launcher, nodes=2)
        return planned.to_shell().replace(os.path.basename(planned.details.folder).lstrip("."), "")

    def _runnable(self, job: MPIRanks) -> Runner:
        try:
            planned: Plan = plan(job, launcher=self.launcher)
        except Unsupported as error:
            pytest.skip(str(error))
        layout = planned.details.layout
        if planned.details.obstacle or (layout and layout.allocation.imagined):
            pytest.skip(planned.details.obstacle or "this is not one of its jobs")
        return mpirun(job, launcher=self.launcher)

    @pytest.mark.parametrize("asked", _LAUNCHES)
    def test_a_request_changes_the_launch_or_is_refused(self, asked: str) -> None:
        with_it, without_it = _LAUNCHES[asked]
        try:
            line = self._planned(with_it)
        except (Unsupported, MPITooManyRanks) as error:
            assert str(error), "a refusal says why"
        else:
            assert line != self._planned(without_it), f"the request for {asked} is dropped"

    def test_the_same_launch_gets_the_same_line_and_nothing_is_written(self) -> None:
        assert self._planned(_ATM * 2) == self._planned(_ATM * 2)
        assert os.listdir() == ["suite.yaml"]

    def test_no_value_of_a_variable_is_on_the_line(self) -> None:
        planned = plan(mpirun(_ATM.env(OWN="made-up-1")).env(SHARED="made-up-2"), launcher=self.launcher)
        assert "made-up" not in " ".join(planned.argv)

    def test_each_rank_runs_once_with_its_own_number(self) -> None:
        variable = registry().launcher(self.launcher).rank_variable
        ranks = mpi("printenv")[variable] if variable else mpi("echo")["ran"]
        printed = runstr(self._runnable(ranks * 2), timeout=_TIMEOUT)
        assert sorted(printed.split()) == (["0", "1"] if variable else ["ran", "ran"])

    def test_arguments_arrive_unchanged(self) -> None:
        printed = runstr(self._runnable(mpi("printf")["[%s]", _HARD_WORDS]), timeout=_TIMEOUT)
        assert printed.rstrip("\n") == "".join(f"[{word}]" for word in _HARD_WORDS)

    def test_each_program_has_its_own_variables_and_directory(self) -> None:
        os.mkdir("ocean")
        show = mpi("sh")["-c", 'echo "$CASE:${PWD##*/}:$OMP_NUM_THREADS"']
        printed = runstr(self._runnable(show.env(CASE="a b") + show.cd("ocean")), timeout=_TIMEOUT)
        assert sorted(printed.splitlines()) == [":ocean:1", f"a b:{Path.cwd().name}:1"]

    def test_a_rank_that_fails_is_named_and_ends_the_launch(self) -> None:
        with pytest.raises(ExitStatusException) as raised:
            checkrun(self._runnable(mpi("sleep")[2 * _TIMEOUT] + mpi("sh")["-c", "exit 17"]), timeout=_TIMEOUT)
        error = raised.value
        assert (error.status, error.failure.rank, error.failure.cause) == (17, 1, "exit status"), str(error)

    def test_a_timeout_leaves_no_rank_and_no_file(self) -> None:
        rank = mpi("sh")["-c", "while :; do date +%s%N > alive; sleep 0.1; done"]
        with pytest.raises(CommandTimeout):
            checkrun(self._runnable(rank), timeout=3)
        with contextlib.suppress(FileNotFoundError):
            os.remove("alive")
        time.sleep(0.5)
        assert glob.glob("alive") + glob.glob(".mpirun_kit.*") == []


class SchedulerSuite(_Suite):
    """Set ``scheduler`` to its name, and ``hosts`` to the names of the hosts of the job that ``job`` gives."""

    scheduler: str
    hosts: Sequence[str]

    @pytest.fixture
    def job(self) -> Mapping[str, str]:
        """The variables of one of its jobs."""
        raise NotImplementedError("Give the subclass a fixture named job.")

    @property
    def _plugin(self) -> Scheduler:
        return next(each for each in registry().schedulers() if each.name == self.scheduler)

    def _card(self, job: MPIRanks, **options: Any) -> str:
        planned = plan(job, site=_write_site(self.scheduler), launcher="hydra")
        return planned.card(**{"time": "1h", **options})

    def test_there_is_no_job_without_its_variables(self) -> None:
        assert not self._plugin.in_job({})
        assert self._plugin.read({}) is None

    def test_a_job_has_its_hosts_in_order(self, job: Mapping[str, str]) -> None:
        allocation = self._plugin.read(job)
        assert self._plugin.in_job(job) and allocation is not None
        assert allocation.scheduler == self.scheduler
        assert [host.name for host in allocation.with_each_host_once().hosts] == list(self.hosts)
        assert all(host.cpus >= 1 for host in allocation.hosts)

    def test_a_farms_tasks_are_not_in_the_job(self, job: Mapping[str, str]) -> None:
        """Else a launch inside a task would take all of the job's nodes."""
        assert not self._plugin.in_job({name: value for name, value in job.items() if self._is_inherited(name)})

    @pytest.mark.parametrize("name", ["PATH", "HOME", "LD_LIBRARY_PATH", "OMP_STACKSIZE", "PETSC_DIR", "PE_ENV"])
    def test_a_farms_tasks_keep_the_users_variables(self, name: str) -> None:
        assert self._is_inherited(name)

    def _is_inherited(self, name: str) -> bool:
        return is_listed(name, self._plugin.kept_variables) or not is_listed(name, self._plugin.job_variables)

    @pytest.mark.parametrize("asked", _CARDS)
    def test_a_request_changes_the_card_or_is_refused(self, asked: str) -> None:
        job, options = _CARDS[asked]
        try:
            card = self._card(job, **options)
        except Unsupported as error:
            assert str(error), "a refusal says why"
        else:
            assert card != self._card(job if options else _ATM), f"the request for {asked} is dropped"

    def test_a_card_is_all_comments_whatever_text_it_is_given(self) -> None:
        with contextlib.suppress(Unsupported):
            card = self._card(_ATM, account="a b; `id` #c")
            assert all(line.startswith("#") for line in card.splitlines())
