import pytest
from support.hardware import Machine


@pytest.fixture(scope="session", params=["apart", "adjacent"])
def machine(request):
    with Machine(request.param) as machine:
        yield machine


def pytest_collection_modifyitems(items):
    for item in items:
        if "machine" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(1500))
