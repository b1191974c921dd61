# @package _global_
# ReBased: LayerNorm, then squared scores. B and C are 8 wide, so a layer is added.
defaults:
  - /experiment/block/parallel

model:
  pattern: "MMMMMMMMMMMMMMMMMMMMMMMMM"
  ablation:
    feature_map: rebased
