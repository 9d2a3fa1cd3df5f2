# Ursa, NOAA research
# Facts from: NOAA's RDHPCS user guides and NOAA-EMC/global-workflow (env/, ush/, config.resources).
# This file has not been run on that machine. Prove it there with: mpirun-kit check
version: 1
recognise:
  variables: {MACHINE_ID: ursa, MACHINE: ursa, SLURM_CLUSTER_NAME: ursa}
  # Compute nodes are known by the job's submit host. The value of SLURM_CLUSTER_NAME is a guess.
  hosts: ["ufe[0-9][0-9]", "uecflow01"]
scheduler: slurm
launcher: slurm_srun
cores: 192
memory: 360G
gpu_nodes:  # of the partition u1-h100. In u1-gh and u1-mi300x, Slurm's counts hold
  cores: 192
  gpus: 2
  directives: [--partition=u1-h100, --qos=gpu]  # a project with no share of the GPUs needs --qos gpuwf
  card_needs: [--partition, --qos]
launchers:
  slurm_srun:
    add: [--hint=nomultithread, "--distribution=block:block"]
