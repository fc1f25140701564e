import pytest

from tests.integration.pair import Pair


@pytest.fixture(scope="session")
def pair():
    ranks = Pair()
    yield ranks
    ranks.stop()
