# @package _global_
# Mamba-2 at 1.3B. The width chooses the recipe.
defaults:
  - override /model: mamba2_1_3b
  - override /data: pile_gpt2
