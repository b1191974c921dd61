# @package _global_
# exp on B and C.
defaults:
  - /experiment/block/parallel

model:
  ablation:
    feature_map: exp
