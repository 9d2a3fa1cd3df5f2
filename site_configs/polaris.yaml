# Polaris, ALCF
# Facts from: argonne-lcf/user-guides.
# This file has not been run on that machine. Prove it there with: mpirun-kit check
version: 1
recognise:
  hosts: ["polaris-login-[0-9]*", "*.polaris.alcf.anl.gov"]
scheduler: pbs
launcher: pbs_cray_intel
cores: 32
hyperthreads: 2
numa_domains: 4
gpus: 4
binding: depth
directives: ["-l filesystems=home:eagle"]  # name others with --directive
card_needs: [-l filesystems=]
