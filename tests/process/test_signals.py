"""SIGUSR1 and SIGUSR2 reach the ranks."""

from support import together
from support.machines import install


def test_on_one_machine(mpi_install):
    together.assert_signals_arrive(mpi_install, mpi_install.launcher, ranks=("-n", 4))


def test_through_srun(kit, lab):
    together.assert_signals_arrive(kit, "slurm_srun", lab.salloc())


def test_across_nodes_under_hydra_which_sigusr2_would_kill(lab):
    together.assert_signals_arrive(install("mpich"), "hydra", lab.salloc())
