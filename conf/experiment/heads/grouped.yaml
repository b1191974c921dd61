# @package _global_
# Each head has its own x, and six share a B and a C. Fewer layers keep the size.
defaults:
  - /experiment/block/parallel

model:
  pattern: "MMMMMMMMMMMMMMMMMMMMMM"
  n_groups: 4
