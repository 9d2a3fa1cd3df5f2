# Frontier, OLCF
# Facts from: OLCF's user guide and mache.
# This file has not been run on that machine. Prove it there with: mpirun-kit check
version: 1
recognise:
  variables: {LMOD_SYSTEM_NAME: frontier}
  hosts: ["*.frontier.olcf.ornl.gov", "frontier[0-9][0-9][0-9][0-9][0-9]"]
scheduler: slurm
launcher: slurm_srun
cores: 56  # 8 of the 64 are reserved unless the job card says -S 0
hyperthreads: 2
gpus: 8
gpu_variable: ROCR_VISIBLE_DEVICES
launchers:
  slurm_srun:
    add_with_gpus: [--gpu-bind=closest]
