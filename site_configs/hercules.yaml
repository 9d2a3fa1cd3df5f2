# Hercules, at Mississippi State University
# Facts from: NOAA's RDHPCS user guides and NOAA-EMC/global-workflow (env/, ush/, config.resources).
# This file has not been run on that machine. Prove it there with: mpirun-kit check
version: 1
recognise:
  variables: {MACHINE_ID: hercules, MACHINE: hercules, SLURM_CLUSTER_NAME: hercules}
  # Compute nodes are known by the job's submit host. The value of SLURM_CLUSTER_NAME is a guess.
  hosts: ["hercules-login-[1-4]", "hercules-devel-[12]"]
scheduler: slurm
launcher: slurm_srun
cores: 80
memory: 500G
gpus: 0
env:
  KMP_AFFINITY: scatter
  I_MPI_EXTRA_FILESYSTEM: 1
