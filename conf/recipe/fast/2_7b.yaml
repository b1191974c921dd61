# @package _global_
defaults:
  - /recipe/2_7b
  - /recipe/fast
  - _self_

optim:
  lr: 3.5e-4
