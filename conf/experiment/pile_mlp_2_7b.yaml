# @package _global_
# mamba2_mlp_2_7b on 300B tokens of the Pile.
defaults:
  - override /model: mamba2_mlp_2_7b
  - override /data: pile
