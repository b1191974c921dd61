# @package _global_
# Each head has its own B.
defaults:
  - /experiment/block/parallel

model:
  ablation:
    heads: multi_key
