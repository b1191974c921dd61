# @package _global_
# The Transformer++ of about the size of mamba2_d64.
defaults:
  - /experiment/miniature/mamba2_d64

model:
  pattern: "*-*-"
  attn_head_dim: 16
  attn_kv_heads: null
  mlp_width: 192
