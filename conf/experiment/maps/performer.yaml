# @package _global_
# Performer: exponentials of random projections.
defaults:
  - /experiment/block/parallel

model:
  ablation:
    feature_map: performer
