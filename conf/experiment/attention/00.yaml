# @package _global_
# Mamba-2 at 350M. An attention layer of this shape is about as large as the layer it replaces.
defaults:
  - override /model: mamba2_370m
  - override /data: pile_gpt2

model:
  d_state: 64
  attn_heads: 12
  attn_head_dim: 128
  attn_conv: 4
