import pytest

from mamba2_megatron.interop.export import export
from tests.interop.models import save_checkpoint


@pytest.fixture
def exported(tmp_path):
    """Export a model, and return the folder."""

    def run(model, name="out", **options):
        source = save_checkpoint(model, tmp_path / f"{name}-checkpoint")
        export(source, tmp_path / name, **{"tokenizer": "bytes"} | options)
        return tmp_path / name

    return run
