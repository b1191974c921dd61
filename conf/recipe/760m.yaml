# @package _global_
# The paper's scaling-law run at this size: 15B tokens.
data:
  seq_len: 2048
train:
  global_batch: 256
  steps: 29000
optim:
  lr: 1.25e-3
