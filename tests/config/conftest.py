import logging

import pytest


@pytest.fixture
def warnings(monkeypatch, tmp_path):
    """What the package has logged so far. The test runs in an empty folder, far from any run."""
    monkeypatch.chdir(tmp_path)
    logger, lines = logging.getLogger("mamba2_megatron.config"), []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(logger, "handlers", [handler])
    logger.setLevel(logging.WARNING)
    yield lines
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def write(tmp_path):
    """Write a file of the user's own, and return their --config-dir."""

    def write(name, text):
        path = tmp_path / "my" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "my"

    return write
