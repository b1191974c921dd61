"""`python train.py OVERRIDES` is `m2m train OVERRIDES`, for a checkout and for torchrun."""

import sys

from mamba2_megatron.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
