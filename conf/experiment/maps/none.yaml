# @package _global_
# No map on B and C.
defaults:
  - /experiment/block/parallel

model:
  ablation:
    feature_map: none
