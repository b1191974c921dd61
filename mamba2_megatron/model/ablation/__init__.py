"""The paper's variants of the Mamba-2 layer: plain PyTorch around `ssd`."""
