# @package _global_
# The Mamba-2 block, at 125M.
defaults:
  - override /model: mamba2_130m
  - override /data: pile_gpt2

model:
  d_state: 64
