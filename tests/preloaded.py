"""What the fork server of tests/forked.py runs, so that each of its children need not.

It must not touch CUDA, which does not survive a fork.
"""

import gc

import pytest  # noqa: F401
import torch._dynamo  # noqa: F401

import mamba2_megatron.cli.main
import mamba2_megatron.interop.load
import mamba2_megatron.training.start  # noqa: F401
from mamba2_megatron.config.load import load_config

load_config()  # Hydra finds its plugins and builds its parser on first use
gc.freeze()  # a child's collections would otherwise walk, and so copy, all of this memory
