# @package _global_
# cosFormer: ReLU, and scores that fall with distance as a cosine.
defaults:
  - /experiment/block/parallel

model:
  ablation:
    feature_map: cosformer
