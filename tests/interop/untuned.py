import contextlib
import sys

import pytest


@contextlib.contextmanager
def untuned_mamba_ssm():
    """Give each of its kernels one configuration. Tuning them would take a minute."""
    import mamba_ssm  # noqa: F401
    from triton.runtime import Autotuner

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in sys.modules if name.startswith("mamba_ssm.ops.triton.")]:
            for kernel in vars(sys.modules[name]).values():
                if isinstance(kernel, Autotuner) and "mamba3" not in name:
                    patch.setattr(kernel, "configs", kernel.configs[-1:])
        yield
