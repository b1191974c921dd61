"""`python -m mamba2_megatron` is `m2m`."""

import sys

from mamba2_megatron.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
