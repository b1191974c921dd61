# @package _global_
# SiLU on B and C, as in Mamba-2.
defaults:
  - /experiment/block/parallel
