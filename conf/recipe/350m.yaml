# @package _global_
# The paper's scaling-law run at this size: 7B tokens.
data:
  seq_len: 2048
train:
  global_batch: 256
  steps: 13500
optim:
  lr: 1.5e-3
