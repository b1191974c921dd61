import errno
from unittest.mock import Mock

import pytest

from mamba2_megatron import errors
from mamba2_megatron.errors import TransientError, with_retries


@pytest.fixture(autouse=True)
def three_quick_tries(monkeypatch):
    monkeypatch.setattr(errors, "RETRY_WAITS", (0, 0))


def test_a_passing_fault_is_retried_and_a_lasting_one_is_no_mistake_of_the_users():
    stale, broken = OSError(errno.ESTALE, "stale"), OSError(errno.EIO, "broken")
    assert with_retries(Mock(side_effect=[stale, broken, "read"]), "read it") == "read"
    with pytest.raises(TransientError, match=r"Could not read it in 3 tries: .*broken"):
        with_retries(Mock(side_effect=[stale, stale, broken, "read"]), "read it")


@pytest.mark.parametrize("number", [errno.ENOENT, errno.EACCES, errno.ENOSPC, errno.EROFS, None])
def test_what_needs_a_person_is_not_retried(number):
    with pytest.raises(OSError, match="mend me"):
        with_retries(Mock(side_effect=[OSError(number, "mend me"), "read"]), "read it")
