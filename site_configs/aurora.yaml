# Aurora, ALCF
# Facts from: argonne-lcf/user-guides.
# This file has not been run on that machine. Prove it there with: mpirun-kit check
version: 1
recognise:
  # Short names like x4407c6s2b0n0 occur at other sites too, so compute nodes are known by their domain.
  hosts: ["aurora-uan-[0-9]*", "*.aurora.alcf.anl.gov"]
scheduler: pbs
launcher: pbs_cray_intel
cores: 102  # cores 0 and 52 of the 104 are reserved
hyperthreads: 2
numa_domains: 2
gpus: 6
gpu_tiles: 2  # the frameworks module sets ZE_FLAT_DEVICE_HIERARCHY=FLAT, which makes each tile a device
gpu_variable: ZE_AFFINITY_MASK
binding: depth
directives: ["-l filesystems=home:flare"]  # name others with --directive
card_needs: [-l filesystems=]
