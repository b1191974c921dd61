# @package _global_
# Mamba-2 at 350M. The width chooses the recipe.
defaults:
  - override /model: mamba2_370m
  - override /data: pile_gpt2
