# Orion, at Mississippi State University
# Facts from: NOAA's RDHPCS user guides, NOAA-EMC/global-workflow (env/, ush/, config.resources) and HAFS issue
# 205.
# This file has not been run on that machine. Prove it there with: mpirun-kit check
version: 1
recognise:
  variables: {MACHINE_ID: orion, MACHINE: orion, SLURM_CLUSTER_NAME: orion}
  # Compute nodes are known by the job's submit host. The value of SLURM_CLUSTER_NAME is a guess.
  hosts: ["orion-login-[1-4]", "orion-devel-[12]"]
scheduler: slurm
launcher: slurm_srun
cores: 40
memory: 180G
gpus: 0
stack: unlimited  # jobs have crashed here on the default limit
env:
  KMP_AFFINITY: scatter
