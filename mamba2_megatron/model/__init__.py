"""The layers and the language model.

Shape letters: b batch, T length, d model width, H heads, P head size, G groups, N state size,
V vocabulary. Under parallelism they are this rank's share.
"""
