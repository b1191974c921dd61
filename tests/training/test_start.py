import pytest
import torch

from mamba2_megatron.config.load import load_config
from mamba2_megatron.errors import UserError
from mamba2_megatron.training.start import _for_device


@pytest.mark.parametrize("setting", ["d_conv", "attn_conv"])
def test_a_convolution_wider_than_the_kernel_is_refused_on_a_gpu_alone(setting):
    widest, wider = (load_config(["model=tiny_hybrid", f"model.{setting}={n}"]) for n in (4, 5))
    assert _for_device(widest, torch.device("cuda")).train.precision == "bf16"
    assert _for_device(wider, torch.device("cpu")).train.precision == "fp32"
    with pytest.raises(UserError, match=rf"model\.{setting} is 5\. On a GPU it must be 4 or less"):
        _for_device(wider, torch.device("cuda"))
