version: 1
recognise:
  variables: {MY_CLUSTER: example}
  hosts: ["example-login*", "*.example.invalid"]
  paths: [/example/scratch]
scheduler: slurm
launcher: slurm_srun
cores: 64
hyperthreads: 2
count_hyperthreads: false
gpus: 0
gpu_nodes: {cores: 32, gpus: 4}
gpu_variable: CUDA_VISIBLE_DEVICES
binding: depth
launchers:
  slurm_srun:
    add: [--mem=0]
    add_with_gpus: [--gpu-bind=closest]
    remove: [--hint]
env:
  OMP_STACKSIZE: 512M
stack: unlimited
batch_node: false
sync: true
turbo_khz: 2601000
serial_runner: farm
