# @package _global_
# Random Feature Attention: sines and cosines of random projections.
defaults:
  - /experiment/block/parallel

model:
  ablation:
    feature_map: random_features
