# WCOSS2 (Cactus and Dogwood), NOAA's operational machines
# Facts from: NOAA-EMC/global-workflow (env/, ush/, config.resources), its pull requests 755 and 4468, and
# HAFS's produtil.
# This file has not been run on that machine. Prove it there with: mpirun-kit check
version: 1
recognise:
  variables: {MACHINE_ID: wcoss2, MACHINE: wcoss2}
  hosts: ["*.cactus.wcoss2.ncep.noaa.gov", "*.dogwood.wcoss2.ncep.noaa.gov", "clogin[0-9]*", "dlogin[0-9]*"]
  paths: [/lfs/h1, /lfs/h3]  # the test machine Acorn has only the first
scheduler: pbs
launcher: pbs_cray_intel
cores: 128
hyperthreads: 2
memory: 500G  # that can be reserved, of 512
gpus: 0
binding: depth  # core gave threaded programs uneven run times
batch_node: true  # exe() goes through mpiexec, as with produtil
sync: false  # produtil does not sync here
env:
  OMP_PLACES: cores
# To run mpiserial() batches as the operational scripts do, extend this site with serial_runner: cfp
