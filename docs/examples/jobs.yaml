# Five steps of NOAA's global-workflow, at two resolutions and on two machines.
version: 1
sites: [wcoss2, hera]
choices: {CASE: [C384, C768]}
values: {layout_x: 8, layout_y: 8, model_threads: 2, writers: 240}

defaults:
  time: 15m
  account: gfs
  exclusive: true
  rules:
    - {if: {site: wcoss2}, queue: dev}
    - {if: {site: hera}, qos: batch}

jobs:
  anal:
    time: 1h
    rules:
      - {if: {CASE: C384}, ranks: 160, threads: 10}
      - {if: {CASE: C384, site: hera}, ranks: 270, threads: 8}
      - {if: {CASE: C768}, ranks: 825, threads: 5}
      - {if: {CASE: C768, site: wcoss2}, ranks: 832, threads: 8}
      - {if: {site: wcoss2}, env: {OMP_STACKSIZE: 1G}}

  fcst:  # the model makes its own threads out of ranks
    time: 6h
    ranks: (layout_x * layout_y * 6 + writers) * model_threads
    fill_nodes: true
    rules:
      - {if: {CASE: C768}, values: {layout_x: 12, layout_y: 16, model_threads: 4, writers: 480}}

  upp:
    ranks: 120
    node_memory: all
    rules:
      - {if: {CASE: C768, site: hera}, ppn: 20}

  atmos_products:  # a farm of serial commands, as is the next
    ranks: 24

  wavepostsbs:
    time: 3h
    ranks: 8
    exclusive: false
    node_memory: 10G
