"""Utilisation across nodes: one small reporter on each writes to a shared folder, and the watch reads them all."""

import contextlib
import json
import os
import pickle
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from mpirun_kit.watch.meters import Meter, Reading, Sampler

_SETTINGS, _ASK = "watch.settings", "watch.describe"


class Reports:
    """Reads the reporters of a launch as one meter.

    A report is stale when it has not changed for a while by this node's clock, so clocks need not agree.
    """

    def __init__(self, folder: str, hosts: Sequence[str]) -> None:
        self._folder = Path(folder)
        self._hosts = list(hosts)
        self._seen: dict[int, tuple[float, dict[str, object]]] = {}
        self._stale = 0.0

    def prepare(self, patience: float, samplers: Sequence[Sampler]) -> None:
        """Leave the reporters their settings. The folder is private to the user."""
        (self._folder / _SETTINGS).write_bytes(pickle.dumps((patience, samplers)))

    def pace(self, patience: float) -> float:
        self._stale = patience * 0.75
        return min(patience / 8, 5.0)

    def _refresh(self) -> None:
        for node in range(len(self._hosts)):
            with contextlib.suppress(OSError, ValueError):
                report = json.loads((self._folder / f"watch.{node}").read_bytes())
                if node not in self._seen or self._seen[node][1] != report:
                    self._seen[node] = time.monotonic(), report

    def read(self, max_age: float) -> Reading:
        self._refresh()
        result = Reading()
        for node, host in enumerate(self._hosts):
            changed, report = self._seen.get(node, (0.0, {}))
            host = str(report.get("host", host))
            if report.get("ended"):
                continue
            if not report or time.monotonic() - changed > self._stale:
                result.blind = f"the report from {host} is {'stale' if report else 'missing'}"
                continue
            if report["blind"]:
                result.blind = f"on {host} {report['blind']}"
            if (use := float(str(report["utilisation"]))) >= result.utilisation:
                result.utilisation, result.busiest = use, f"{report['busiest']} on {host}"
        return result

    def evidence(self) -> str:
        (self._folder / _ASK).touch()
        deadline = time.monotonic() + min(self._stale + 1, 12)
        while True:
            self._refresh()
            reports = [report for _, report in self._seen.values() if not report.get("ended")]
            if all("processes" in report for report in reports) or time.monotonic() > deadline:
                return "\n".join(f"on {r['host']}:\n{r.get('processes', 'no answer')}" for r in reports)
            time.sleep(0.05)


def main() -> None:
    """Report on the ranks of this node until they have all ended."""
    if os.fork():  # the rank that started us must not be left with a child
        return
    folder = Path(sys.argv[1])
    node = sys.argv[2]
    token = sys.argv[3]
    patience, samplers = pickle.loads((folder / _SETTINGS).read_bytes())
    meter, idle = Meter(token, tuple, samplers), 0
    with contextlib.suppress(FileNotFoundError):  # the folder goes when the launch has ended
        while idle < 3:
            reading = meter.read(0)
            idle = 0 if meter.pids else idle + 1
            report = {"host": os.uname().nodename, "time": time.time(), "ended": idle >= 3, "blind": reading.blind}
            report |= {"utilisation": reading.utilisation, "busiest": reading.busiest}
            if (folder / _ASK).exists():
                report["processes"] = meter.evidence()
            (folder / f"watch.{node}.new").write_text(json.dumps(report))
            os.replace(folder / f"watch.{node}.new", folder / f"watch.{node}")
            time.sleep(0.1 if idle else meter.pace(patience))
