import inspect

import pytest

from tests.support.ranks import Ranks


@pytest.fixture(scope="package", autouse=True)
def ranks(request):
    pool = Ranks(request.config.getoption("--ranks"), prefer_gpus=True)
    yield pool
    pool.stop()


def pytest_pyfunc_call(pyfuncitem):
    """Each test in this folder runs on every rank, and not in pytest's own process."""
    names = inspect.signature(pyfuncitem.function).parameters
    pyfuncitem.funcargs["ranks"].run(
        pyfuncitem.function, **{name: pyfuncitem.funcargs[name] for name in names}
    )
    return True
