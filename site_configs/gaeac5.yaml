# Gaea C5, NOAA research
# Facts from: NOAA's RDHPCS user guides, NOAA-EMC/global-workflow (env/, ush/detect_machine.sh) and UFS_UTILS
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
gpus: 0
directives: [--clusters=c5]
