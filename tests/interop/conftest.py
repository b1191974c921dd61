import sys

import pytest

from mamba2_megatron.interop.export import export
from tests.interop.models import save_checkpoint


@pytest.fixture
def private_module_cache(tmp_path, monkeypatch):
    """transformers copies a wrapper's code to a cache, and imports it from there."""
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


@pytest.fixture
def exported(tmp_path):
    """Export a model, and return the folder."""

    def run(model, name="out", **options):
        source = save_checkpoint(model, tmp_path / f"{name}-checkpoint")
        export(source, tmp_path / name, **{"tokenizer": "bytes"} | options)
        return tmp_path / name

    return run
