"""Each op is a folder: a PyTorch reference, Triton stages and one entry point.

Shape letters: b batch, T length, H heads, P head size, G groups, N state size, D channels,
W convolution width, V vocabulary.
"""
