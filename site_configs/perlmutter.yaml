# Perlmutter, NERSC
# Facts from: the machine files of E3SM, mache and WarpX, WarpX's issue tracker, and NERSC's job examples.
# This file has not been run on that machine. Prove it there with: mpirun-kit check
version: 1
recognise:
  variables: {NERSC_HOST: perlmutter}
  hosts: ["*.perlmutter.nersc.gov"]
scheduler: slurm
launcher: slurm_srun
cores: 128
hyperthreads: 2
spare_hyperthreads: true  # jobs here count 256 CPUs a node
directives: [--constraint=cpu]
gpu_nodes: {cores: 64, gpus: 4, directives: [--constraint=gpu]}
launches_per_node: 3  # Slingshot's limit, by NERSC's examples of jobs that share nodes
launchers:
  slurm_srun:
    remove: [--gpus-per-task]  # it hides the node's other GPUs, and CUDA-aware MPI then fails within a node
