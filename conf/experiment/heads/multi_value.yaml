# @package _global_
# Each head has its own x, as in Mamba-2.
defaults:
  - /experiment/block/parallel
