# @package _global_
# Transformer++ at 125M. The width chooses the recipe.
defaults:
  - override /model: transformerpp_2_7b
  - override /data: pile_gpt2

model:
  pattern: "*-*-*-*-*-*-*-*-*-*-*-*-"
  d_model: 768
  attn_head_dim: 64
  mlp_width: null
