# Perlmutter, NERSC
# Facts from: the machine files of E3SM, mache and WarpX (NERSC's own guide was not at hand).
# This file has not been run on that machine. Prove it there with: mpirun-kit check
version: 1
recognise:
  variables: {NERSC_HOST: perlmutter}
  hosts: ["*.perlmutter.nersc.gov"]
scheduler: slurm
launcher: slurm_srun
cores: 128
hyperthreads: 2
count_hyperthreads: true  # jobs here count 256 CPUs a node
gpu_nodes: {cores: 64, gpus: 4}
