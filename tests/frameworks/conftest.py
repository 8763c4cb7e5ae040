"""The real frameworks, which `.ci/frameworks` installs. Only the ranks import them."""

import pytest

from tests.support.ranks import Ranks


@pytest.fixture(scope="module", autouse=True)
def ranks(request):
    """Each file has processes of its own, since each framework patches torch in its own way."""
    pool = Ranks(getattr(request.module, "RANKS", 4))
    yield pool
    pool.stop()
