"""A forecast cycle: the model writes a file each hour, each is post-processed as it appears, and a bulletin follows.

It reads forcing.txt and stations.txt from the working directory. Run it again after a crash, or after changing either
file, and only what is needed runs.
"""

import logging
import sys
from pathlib import Path

from mpirun_kit import mpi
from mpirun_kit.farm import Farm

HOURS = range(6)
MODEL = mpi(sys.executable)[Path(__file__).resolve().with_name("hourly_model.py"), len(HOURS)]


def post(history, product):
    Path(product).write_text(f"{float(Path(history).read_text()) - 273.15:.1f}")
    logging.info("made %s", product)


def bulletin(products):
    warmest = max(float(Path(product).read_text()) for product in products)
    stations = Path("stations.txt").read_text().split()
    Path("bulletin.txt").write_text("".join(f"{station}: up to {warmest} C\n" for station in stations))
    logging.info("made bulletin.txt")


logging.basicConfig(level=logging.INFO, format="%(message)s")
with Farm(state="cycle.state") as farm:
    forecast = farm.options(inputs=["forcing.txt"], priority=1).add(MODEL.memory("100M") * 2, retries=1)
    products = [f"f{hour:03}.product" for hour in HOURS]
    for hour, product in zip(HOURS, products, strict=True):
        history = farm.wait_for(f"f{hour:03}.nc", timeout="1h", until=forecast)
        farm.options(outputs=[product], memory="200M").add(post, history, product)
    farm.options(inputs=["stations.txt", *products], outputs=["bulletin.txt"]).add(bulletin, products)
print(Path("bulletin.txt").read_text(), end="")
