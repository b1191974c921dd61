# @package _global_
# Each head has its own x, B and C. Fewer layers keep the size.
defaults:
  - /experiment/block/parallel

model:
  pattern: "MMMMMMMMMMMMMMM"
  ablation:
    heads: multi_head
