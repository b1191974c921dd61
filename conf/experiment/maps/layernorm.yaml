# @package _global_
# LayerNorm on B and C.
defaults:
  - /experiment/block/parallel

model:
  ablation:
    feature_map: layernorm
