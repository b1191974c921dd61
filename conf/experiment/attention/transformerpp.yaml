# @package _global_
# The baseline with no Mamba-2 layers.
defaults:
  - /experiment/scaling/transformerpp_350m
