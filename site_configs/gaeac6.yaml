# Gaea C6, NOAA research
# Facts from: NOAA's RDHPCS user guides, NOAA-EMC/global-workflow (env/, ush/, config.resources) and UFS_UTILS
# issue tracker.
# This file has not been run on that machine. Prove it there with: mpirun-kit check
version: 1
recognise:
  variables: {MACHINE_ID: gaeac6, MACHINE: gaeac6}
  hosts: ["gaea6[1-8]", "c6n[0-9][0-9][0-9][0-9]"]
scheduler: slurm
launcher: slurm_srun
cores: 192
hyperthreads: 2
memory: 360G  # of 384, with a margin for the system
gpus: 0
directives: [--clusters=c6]
