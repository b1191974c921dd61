# @package _global_
# The heads share x, B and C. More layers keep the size.
defaults:
  - /experiment/block/parallel

model:
  pattern: "MMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMM"
  ablation:
    heads: multi_state
