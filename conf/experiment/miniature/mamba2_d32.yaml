# @package _global_
# A miniature of the scaling laws, for a CPU: Mamba-2 on about 20 bytes for each parameter.
defaults:
  - override /model: tiny

model:
  pattern: "MM"
  d_model: 32
train:
  steps: 250
  valid_every: 250
