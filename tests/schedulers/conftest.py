import os

import pytest

_WANTED = bool(os.environ.get("MPIRUN_KIT_TEST_SCHEDULERS"))


def pytest_runtest_setup():
    if not _WANTED:
        pytest.skip("PBS and Flux are slow; name the folder of their builds in MPIRUN_KIT_TEST_SCHEDULERS to use them")
