# @package _global_
# A miniature of the scaling laws, for a CPU: Mamba-2 on about 20 bytes for each parameter.
defaults:
  - override /model: tiny

model:
  pattern: "MMMM"
  d_model: 64
train:
  steps: 1300
  valid_every: 250
