# @package _global_
# The paper's scaling-law run at this size: 26B tokens.
data:
  seq_len: 2048
train:
  global_batch: 256
  steps: 50000
optim:
  lr: 1.0e-3
