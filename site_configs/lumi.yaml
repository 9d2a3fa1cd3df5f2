# LUMI, CSC
# Facts from: Lumi-supercomputer/lumi-userguide.
# This file has not been run on that machine. Prove it there with: mpirun-kit check
version: 1
recognise:
  variables: {SLURM_CLUSTER_NAME: lumi}
  # Compute nodes are known by the job's submit host. The value of SLURM_CLUSTER_NAME is a guess.
  hosts: ["lumi-uan[0-9]*"]
scheduler: slurm
launcher: slurm_srun
cores: 128
hyperthreads: 2
gpu_nodes: {cores: 56, gpus: 8}  # LUMI-G reserves 8 of its 64 cores
gpu_variable: ROCR_VISIBLE_DEVICES
