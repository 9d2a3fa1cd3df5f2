"""Reads a plan that a task returned under release 0.1.0."""

from typing import Any

from mpirun_kit.cluster.plugin_api.launcher import Details
from mpirun_kit.cluster.site import Site

_FIELDS = """why_site why_launcher parts why_env notes layout unset clear stack folder obstacle binding names_hosts
    needs_folder before cancel wrapper movable waits_for_room isolate in_order site"""


class DetailsTuple:
    """The old ``Details``. pickle calls ``__new__`` with its fields, and takes whatever that returns."""

    def __new__(cls, *values: Any) -> Any:
        old = dict(zip(_FIELDS.split(), values, strict=True))
        reasons = old.pop("why_env")
        unset = old.pop("unset")
        stack = old.pop("stack")
        env = {name: (None if name in unset else "", why) for name, why in reasons.items()}
        if stack is not None and old["site"].stack is None:  # a serial program's plan had no site
            old["site"] = Site(stack="unlimited" if stack < 0 else f"{stack >> 10}K")
        return Details(**old, env=env)
