"""The bundled site files."""

from typing import Any

# A copy of each file's ``recognise``, so that a launch elsewhere loads no YAML. A test keeps the two the same.
RECOGNISED_BY: dict[str, dict[str, Any]] = {
    "archer2": {"paths": ("/work/y07",)},
    "aurora": {"hosts": ("aurora-uan-[0-9]*", "*.aurora.alcf.anl.gov")},
    "derecho": {"variables": {"NCAR_HOST": "derecho"}, "hosts": ("derecho[0-9]*", "de[cg][0-9][0-9][0-9][0-9]")},
    "frontier": {
        "variables": {"LMOD_SYSTEM_NAME": "frontier"},
        "hosts": ("*.frontier.olcf.ornl.gov", "frontier[0-9][0-9][0-9][0-9][0-9]"),
    },
    "gaeac5": {
        "variables": {"MACHINE_ID": "gaeac5", "MACHINE": "gaeac5"},
        "hosts": ("gaea5[1-8]", "c5n[0-9][0-9][0-9][0-9]"),
    },
    "gaeac6": {
        "variables": {"MACHINE_ID": "gaeac6", "MACHINE": "gaeac6"},
        "hosts": ("gaea6[1-8]", "c6n[0-9][0-9][0-9][0-9]"),
    },
    "hera": {
        "variables": {"MACHINE_ID": "hera", "MACHINE": "hera", "SLURM_CLUSTER_NAME": "hera"},
        "hosts": ("hfe[0-9][0-9]", "hecflow01"),
    },
    "hercules": {
        "variables": {"MACHINE_ID": "hercules", "MACHINE": "hercules", "SLURM_CLUSTER_NAME": "hercules"},
        "hosts": ("hercules-login-[1-4]", "hercules-devel-[12]"),
    },
    "lumi": {"variables": {"SLURM_CLUSTER_NAME": "lumi"}, "hosts": ("lumi-uan[0-9]*",)},
    "orion": {
        "variables": {"MACHINE_ID": "orion", "MACHINE": "orion", "SLURM_CLUSTER_NAME": "orion"},
        "hosts": ("orion-login-[1-4]", "orion-devel-[12]"),
    },
    "perlmutter": {"variables": {"NERSC_HOST": "perlmutter"}, "hosts": ("*.perlmutter.nersc.gov",)},
    "polaris": {"hosts": ("polaris-login-[0-9]*", "*.polaris.alcf.anl.gov")},
    "ursa": {
        "variables": {"MACHINE_ID": "ursa", "MACHINE": "ursa", "SLURM_CLUSTER_NAME": "ursa"},
        "hosts": ("ufe[0-9][0-9]", "uecflow01"),
    },
    "wcoss2": {
        "variables": {"MACHINE_ID": "wcoss2", "MACHINE": "wcoss2"},
        "hosts": ("*.cactus.wcoss2.ncep.noaa.gov", "*.dogwood.wcoss2.ncep.noaa.gov", "clogin[0-9]*", "dlogin[0-9]*"),
        "paths": ("/lfs/h1", "/lfs/h3"),
    },
}
ALIASES = {"cactus": "wcoss2", "dogwood": "wcoss2"}
