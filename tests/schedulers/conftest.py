import os

import pytest

_WANTED = bool(os.environ.get("MPIRUN_KIT_TEST_SCHEDULERS"))


def pytest_runtest_setup():
    if not _WANTED:
        pytest.skip("slow; set MPIRUN_KIT_TEST_SCHEDULERS to run it: to /opt, or the folder that holds pbs/ and flux/")
