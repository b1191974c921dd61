# @package _global_
# The Mamba-1 block, around SSD.
defaults:
  - /experiment/block/sequential_norm

model:
  ablation:
    norm: false
