"""Tasks that a farm's workers can import."""

from pathlib import Path


def copy(source, target):
    with open("ran", "a") as log:
        print(target, file=log)
    Path(target).write_text(Path(source).read_text())
