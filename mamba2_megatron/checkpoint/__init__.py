"""Checkpoints that appear whole, prove it by checksums, and load on any layout.

docs/checkpoints.md specifies the format.
"""
