# @package _global_
# mamba2_1_3b on 300B tokens of the Pile.
defaults:
  - override /model: mamba2_1_3b
  - override /data: pile

train:
  global_batch: 512
  steps: 286102
