"""A test runs under both numberings of CPUs, unless ``support.hardware.on`` names one.

With ``-n 2 --dist loadgroup``, each numbering has a machine of its own.
"""

import pytest
from support.hardware import NUMBERINGS, Machine


@pytest.fixture(scope="session", params=NUMBERINGS)
def machine(request):
    with Machine(request.param) as machine:
        yield machine


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "machine" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(1500))
            item.add_marker(pytest.mark.xdist_group(item.callspec.params["machine"]))
