"""Tasks that a farm's workers can import."""

import ctypes
import subprocess
from pathlib import Path


def copy(source, target):
    with open("ran", "a") as log:
        print(target, file=log)
    Path(target).write_text(Path(source).read_text())


def runs_the_model(*_):
    subprocess.run("./model", check=True)


def calls_the_library():
    ctypes.CDLL("./libmodel.so").forecast_()
