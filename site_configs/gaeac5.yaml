# Gaea C5, NOAA research
# Facts from: NOAA's RDHPCS user guides, NOAA-EMC/global-workflow (env/, ush/, config.resources) and UFS_UTILS
# issue tracker.
# This file has not been run on that machine. Prove it there with: mpirun-kit check
version: 1
recognise:
  variables: {MACHINE_ID: gaeac5, MACHINE: gaeac5}
  hosts: ["gaea5[1-8]", "c5n[0-9][0-9][0-9][0-9]"]
scheduler: slurm
launcher: slurm_srun
cores: 128
hyperthreads: 2
memory: 240G  # of 251, with a margin for the system
gpus: 0
directives: [--clusters=c5]
