"""A test runs under both numberings of CPUs, unless ``support.hardware.on`` names one."""

import pytest
from support.hardware import NUMBERINGS, Machine


@pytest.fixture(scope="session", params=NUMBERINGS)
def machine(request):
    with Machine(request.param) as machine:
        yield machine


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Puts the tests of one numbering together, so that each machine boots once."""
    places = [place for place, item in enumerate(items) if "machine" in item.fixturenames]
    by_numbering = sorted((items[place] for place in places), key=lambda item: item.callspec.params["machine"])
    for place, item in zip(places, by_numbering, strict=True):
        item.add_marker(pytest.mark.timeout(1500))
        items[place] = item
