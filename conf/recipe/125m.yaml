# @package _global_
# The paper's scaling-law run at this size: 2.5B tokens.
data:
  seq_len: 2048
train:
  global_batch: 256
  steps: 4800
optim:
  lr: 3.0e-3
