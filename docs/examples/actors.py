"""Tasks on any node write one file through a single collector."""

import csv

from mpirun_kit.farm import Actor, Farm, current


class Collector(Actor):
    def __init__(self, path):
        self.file = open(path, "w", newline="")
        self.writer, self.rows = csv.writer(self.file), 0

    def handle(self, message):
        if message != "count":
            self.writer.writerow([self.sender, *message])
            self.rows += 1
        return self.rows

    def close(self):
        self.file.close()


def forecast(station):
    for hour in range(24):
        current().send("collector", (station, hour))


with Farm() as farm:
    collector = farm.spawn(Collector, "out.csv", name="collector")
    for future in [farm.submit(forecast, station) for station in range(10)]:
        future.result()
    print(collector.ask("count").result(), "rows")
