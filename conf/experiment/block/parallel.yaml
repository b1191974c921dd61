# @package _global_
# With no norm before out_proj. The heads and maps ablations start from this.
defaults:
  - /experiment/block/parallel_norm

model:
  ablation:
    norm: false
