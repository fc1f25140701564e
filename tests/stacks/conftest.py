import pytest

from tests.stacks.pair import Pair


@pytest.fixture(scope="session")
def pair():
    ranks = Pair()
    yield ranks
    ranks.stop()
