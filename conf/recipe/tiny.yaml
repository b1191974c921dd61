# @package _global_
# About a minute on a CPU.
data:
  seq_len: 128
train:
  global_batch: 16
  steps: 300
optim:
  lr: 6.0e-3
