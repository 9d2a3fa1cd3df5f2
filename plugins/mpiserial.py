"""Batches of serial commands: on the kit's farm, or on ``cfp`` or NOAA's ``mpiserial`` where a site names one."""

import shlex

from mpirun_kit.plugin import Batch, BatchRunner, Detection, Facts, hookimpl

_MAX_LINE = 1000  # cfp silently cuts a line at 1,024 characters


class MpiSerial(BatchRunner):
    """Runs a batch of serial commands with the kit's farm, cfp or NOAA's mpiserial."""

    name = "mpiserial"

    def detect(self, facts: Facts) -> Detection:
        return Detection(1, "runs batches of serial commands through whichever launcher is chosen")

    def render(self, batch: Batch) -> tuple[list[str], dict[str, str]]:
        if batch.runner == "farm":
            import json

            return batch.on_farm(batch.file("commands.json", json.dumps(list(batch.commands), indent=0))), {}
        lines = []
        for number, command in enumerate(batch.commands, 1):
            if not command.isprintable() or len(command.encode()) > _MAX_LINE:
                command = "/bin/sh " + shlex.quote(batch.file(f"command{number}.sh", command + "\n"))
            lines.append(command + "\n")
        path = batch.file("cmdfile", "".join(lines))
        if batch.runner == "cfp":
            return ["cfp", path], {"CFP_DOALL": "1"}  # or it would start nothing after the first failure
        return ["mpiserial", "-m", path], {}


@hookimpl
def mpirun_kit_batch_runner() -> BatchRunner:
    return MpiSerial()
