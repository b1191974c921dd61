# @package _global_
# The paper's 300B-token run. The rate is five times GPT-3's at this size.
data:
  seq_len: 2048
train:
  global_batch: 512
  steps: 286102
optim:
  lr: 8.0e-4
