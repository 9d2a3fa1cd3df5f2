"""Variables that srun reads as options."""

import pytest

from mpirun_kit import mpi, plan


@pytest.mark.parametrize(
    ("exported", "words"),
    [
        ("gpu", "unset SLURM_GRES"),
        ("gres/gpu:a100:2", "unset SLURM_GRES"),
        ("gpu:1,craynetwork:0", "SLURM_GRES=craynetwork:0"),
        ("gpumem:8G", ""),
        ("none", ""),
    ],
)
def test_a_step_keeps_the_exported_resources_that_are_not_gpus(monkeypatch, exported, words):
    monkeypatch.setenv("SLURM_GRES", exported)
    line = plan(mpi("a"), launcher="srun").to_shell()
    assert words in line and ("SLURM_GRES" in line) == bool(words)
