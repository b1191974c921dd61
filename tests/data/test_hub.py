import pytest

from mamba2_megatron.errors import UserError
from mamba2_megatron.hub import HubUnreachable, fetch


def answer(status):
    error = OSError("refused")
    error.response = type("Response", (), {"status_code": status})
    return error


@pytest.mark.parametrize(
    ("cause", "passes"),
    [(ConnectionResetError(), True), (answer(503), True), (answer(404), False), (None, False)],
)
def test_an_outage_is_told_from_a_wrong_name(monkeypatch, cause, passes):
    def snapshot_download(*_, **__):
        raise ValueError("no such snapshot") from cause

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    with pytest.raises(UserError, match="owner/model") as caught:
        fetch("owner/model", "config.json")
    assert isinstance(caught.value, HubUnreachable) == passes
