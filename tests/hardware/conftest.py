"""A test runs under both numberings of CPUs, unless ``support.hardware.on`` names one."""

import contextlib

import pytest
from support.hardware import NUMBERINGS, Machine


@pytest.fixture(scope="session")
def boot():
    """Gives the machine with a numbering, and keeps it up until another is wanted. Two at once would starve."""
    machine = None

    def with_numbering(numbering):
        nonlocal machine
        if machine is None or machine.numbering != numbering:
            machine = None
            running.close()
            machine = running.enter_context(Machine(numbering))
        return machine

    with contextlib.ExitStack() as running:
        yield with_numbering


@pytest.fixture(params=NUMBERINGS)
def machine(request, boot):
    return boot(request.param)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Puts the tests of one numbering together, so that each machine boots once."""
    places = [place for place, item in enumerate(items) if "machine" in item.fixturenames]
    by_numbering = sorted((items[place] for place in places), key=lambda item: item.callspec.params["machine"])
    for place, item in zip(places, by_numbering, strict=True):
        item.add_marker(pytest.mark.timeout(1500))
        items[place] = item
