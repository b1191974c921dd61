# @package _global_
# ReLU on B and C, and attention weights that add up to one.
defaults:
  - /experiment/maps/relu

model:
  ablation:
    denominator: true
