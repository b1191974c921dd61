# @package _global_
# Mamba-2 at 760M. The width chooses the recipe.
defaults:
  - override /model: mamba2_780m
  - override /data: pile_gpt2
