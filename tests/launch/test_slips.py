"""Requests that are easy to write and would be easy to drop."""

from pathlib import Path

import pytest

from mpirun_kit import ProgSyntaxError, SiteError, bigexe, checkrun, exe, mpi, mpirun, openmp, plan


def site(text):
    Path("site.yaml").write_text(f"extends: hera\n{text}")
    return "site.yaml"


def test_a_discarded_change_is_named_although_a_later_copy_is_run():
    command = exe("true")
    command.env(A=1)
    with pytest.raises(ProgSyntaxError, match=r"test_slips.py:\d+: The result of .env"):
        checkrun(command >= "log")


def test_threads_that_are_overruled_or_too_many_give_a_warning(kit):
    threaded, own = openmp(mpi("a"), 2) * 2, site("env: {OMP_NUM_THREADS: 4}")
    assert "a gets 2 threads" in plan(mpirun(threaded).env(OMP_NUM_THREADS=8), site="hera").warnings[0]
    assert "a gets 1 thread" in plan(mpi("a"), site=own).warnings[0]
    assert "40 cores" in plan(openmp(bigexe("gsi"), 200), site="hera").warnings[0]
    assert (
        plan(threaded, site=own).warnings == plan(mpirun(threaded).env(OMP_NUM_THREADS=2), site="hera").warnings == ()
    )
    assert "contradicts" in kit.cli("plan", "-n", 1, "-t", 2, "--env", "OMP_NUM_THREADS=4", "a", expect=2).stderr


def test_an_option_that_yaml_has_split_at_a_comma_is_refused():
    with pytest.raises(SiteError, match='"--cpu-bind=verbose,cores"'):
        plan(mpi("a"), site=site("launchers: {slurm_srun: {add: [--cpu-bind=verbose,cores]}}"))


def test_a_local_option_typed_with_its_value_is_two_words():
    assert plan(mpi("a").addlocalopts("--cpu-bind core"), site="wcoss2").argv[-3:] == ["--cpu-bind", "core", "a"]


def test_a_plan_says_that_it_has_no_redirects():
    assert "Redirects and pipes" in plan(mpirun(mpi("a")) < "nml", site="hera").explain()


def test_assigning_to_ranks_names_the_method():
    for ranks in (mpi("a"), mpi("a") * 2):
        with pytest.raises(AttributeError, match=r"ranks = ranks\.turbo\(\)"):
            ranks.turbomode = True
