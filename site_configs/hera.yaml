# Hera, NOAA research
# Facts from: NOAA's RDHPCS user guides, NOAA-EMC/global-workflow (env/, ush/, config.resources) and HAFS.
# This file has not been run on that machine. Prove it there with: mpirun-kit check
version: 1
recognise:
  variables: {MACHINE_ID: hera, MACHINE: hera, SLURM_CLUSTER_NAME: hera}
  # Compute nodes are known by the job's submit host. The value of SLURM_CLUSTER_NAME is a guess.
  hosts: ["hfe[0-9][0-9]", "hecflow01"]
scheduler: slurm
launcher: slurm_srun
cores: 40
memory: 90G  # of 96, with a margin for the system
gpus: 0
