# @package _global_
# 300B tokens. The paper has no run of this size: these values are this project's choice.
data:
  seq_len: 4096
train:
  global_batch: 1024
  steps: 71526
optim:
  lr: 3.0e-4
