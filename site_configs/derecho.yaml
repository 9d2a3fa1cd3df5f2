# Derecho, NSF NCAR
# Facts from: NCAR/HPC-Docs, NCAR/mpibind and ESMCI/ccs_config_cesm.
# This file has not been run on that machine. Prove it there with: mpirun-kit check
version: 1
recognise:
  variables: {NCAR_HOST: derecho}
  hosts: ["derecho[0-9]*", "de[cg][0-9][0-9][0-9][0-9]"]
scheduler: pbs
launcher: pbs_cray_intel
cores: 128
hyperthreads: 2
gpu_nodes: {cores: 64, gpus: 4}
binding: depth
