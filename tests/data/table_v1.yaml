# Every key of version 1. Later releases must read this file as it is.
version: 1
sites: [wcoss2, hera]
choices: {CASE: [C384, C768], MEMBERS: [20, 80]}
values: {layout_x: 8, layout_y: 8, tiles: 2 * 3}
defaults:
  time: 30m
  account: gfs
  rules:
    - {if: {site: hera}, qos: batch, directives: [--no-kill]}
jobs:
  anal:
    time: PT1H
    exclusive: true
    queue: dev
    node_memory: all
    rules:
      - {if: {CASE: C384}, ranks: 160, threads: 10}
      - {if: {CASE: C384, site: hera}, ranks: 270, threads: 8}
      - {if: {CASE: C768}, ranks: 825, threads: 5}
      - {if: {site: [wcoss2]}, env: {OMP_STACKSIZE: 1G}}
  fcst:
    time: "06:00:00"
    env: {START: 12:30:00, DEBUG: no}
    programs:
      atm: {ranks: layout_x * layout_y * tiles, threads: 2, modules: [intel/2024], fill_nodes: true}
      ocn: {ranks: 40, cpus: 2, gpus: 0, ppn: 20, memory: 2G, prefix: [apptainer, exec, ocn.sif]}
      wav: {ranks: 0}
    rules:
      - {if: {CASE: C768}, values: {layout_x: 12}, programs: {ocn: {ranks: 120, env: {DT: 900}}}}
  mean:
    ranks: max(2, MEMBERS // 10)
    exclusive: false
    node_memory: 10G
