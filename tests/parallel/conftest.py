import pytest

from tests.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    with Ranks() as started:
        yield started
