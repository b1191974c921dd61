# @package _global_
# A miniature of the scaling laws, for a CPU: Mamba-2 on about 20 bytes for each parameter.
defaults:
  - override /model: tiny

model:
  pattern: "MMMM"
  d_model: 48
train:
  steps: 750
  valid_every: 250
