# ARCHER2, EPCC. Its service ended on 21 November 2026
# Facts from: ARCHER2-HPC/archer2-docs.
# This file has not been run on that machine. Prove it there with: mpirun-kit check
version: 1
recognise:
  paths: [/work/y07]  # its host names, ln04 and nid001234, occur elsewhere too
scheduler: slurm
launcher: slurm_srun
cores: 128
hyperthreads: 2
gpus: 0
launchers:
  slurm_srun:
    add: [--hint=nomultithread, "--distribution=block:block"]
