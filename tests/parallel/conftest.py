import pytest

from tests.ranks import Ranks


@pytest.fixture(scope="module")  # idle gloo ranks keep polling, and would slow all later tests
def ranks():
    with Ranks() as started:
        yield started
