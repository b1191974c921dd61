# @package _global_
# dt, B and C come from the convolved x and take no activation, as in Mamba-1.
defaults:
  - /experiment/block/parallel_norm

model:
  ablation:
    sequential: true
    feature_map: none
