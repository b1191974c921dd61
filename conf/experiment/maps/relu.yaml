# @package _global_
# ReLU on B and C.
defaults:
  - /experiment/block/parallel

model:
  ablation:
    feature_map: relu
