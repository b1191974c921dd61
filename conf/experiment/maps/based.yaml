# @package _global_
# Based: SiLU, then exp's Taylor series. B and C are 8 wide, so a layer is added.
defaults:
  - /experiment/block/parallel

model:
  pattern: "MMMMMMMMMMMMMMMMMMMMMMMMM"
  ablation:
    feature_map: based
