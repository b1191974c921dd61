# @package _global_
# Transformer++ at 760M. The width chooses the recipe.
defaults:
  - override /model: transformerpp_2_7b
  - override /data: pile_gpt2

model:
  pattern: "*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-"
  d_model: 1536
  attn_head_dim: 96
  mlp_width: null
