# @package _global_
# Mamba-2 at 125M. The width chooses the recipe.
defaults:
  - override /model: mamba2_130m
  - override /data: pile_gpt2
