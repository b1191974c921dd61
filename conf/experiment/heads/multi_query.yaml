# @package _global_
# Each head has its own C.
defaults:
  - /experiment/block/parallel

model:
  ablation:
    heads: multi_query
