# A site file. Save it as ~/.config/mpirun_kit/sites/NAME.yaml, or name its path in MPIRUN_KIT_SITE.
# Every key is optional. The values here are examples; docs/sites.md gives the defaults.
version: 1

# extends: hera               # start from another site, by name or path, and change only what follows

recognise:                    # any one of these is enough; letter case does not matter
  variables: {MY_CLUSTER: example}
  hosts: ["example-login*", "*.example.invalid"]  # this host, or the one that the job was submitted from
  paths: [/example/scratch]   # all must exist

scheduler: slurm              # slurm, pbs, flux, local, or a plugin's
launcher: slurm_srun          # slurm_srun, pbs_cray_intel, flux, openmpi, hydra, or a plugin's

cores: 64                     # usable cores a node
hyperthreads: 2               # hardware threads a core
numa_domains: 1               # of a node, for a plan that is made elsewhere
count_hyperthreads: false     # true makes each hardware thread count as a core
spare_hyperthreads: false     # true lets a launch that has filled every core go on to hardware threads
memory: 240G                  # that jobs may use on a node, where the scheduler does not say
gpus: 0                       # GPUs a node
gpu_nodes: {cores: 32, gpus: 4, memory: 480G}  # other nodes, used when a job asks for GPUs
gpu_variable: CUDA_VISIBLE_DEVICES
gpu_tiles: 1                  # devices that a GPU shows under ZE_FLAT_DEVICE_HIERARCHY=FLAT
launches_per_node: 3          # launches that the network lets share a node
binding: depth                # depth, core or none

launchers:                    # each launcher gets only its own options
  slurm_srun:
    # path: /opt/slurm/bin/srun
    add: [--unbuffered]
    add_with_gpus: [--gpu-bind=closest]
    remove: [--hint]          # options of the kit's own, or of the extended site

directives: [--qos=normal]    # for every job card that the kit writes; gpu_nodes may have its own
card_needs: [--qos]           # a card without one of these is refused; gpu_nodes may have its own

env:                          # for every program; an export or .env() wins over it
  OMP_STACKSIZE: 512M
stack: unlimited              # or a size such as 512M

batch_node: false             # true sends exe() and bigexe() to a compute node through the launcher
observe: true                 # whether programs load the kit's observer through LD_PRELOAD
node_test: test -d /scratch   # a shell command that each node must pass in a screen
sync: true                    # whether runsync() syncs
turbo_khz: 2601000            # the frequency that .turbo() asks for
serial_runner: farm           # what runs mpiserial() batches: farm, cfp or mpiserial
