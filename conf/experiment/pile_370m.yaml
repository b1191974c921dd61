# @package _global_
# mamba2_370m on 300B tokens of the Pile.
defaults:
  - override /model: mamba2_370m
  - override /data: pile

train:
  global_batch: 256
  steps: 572205
