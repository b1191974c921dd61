# @package _global_
# mamba2_attn_2_7b on 300B tokens of the Pile.
defaults:
  - override /model: mamba2_attn_2_7b
  - override /data: pile
