# @package _global_
defaults:
  - /recipe/1_3b
  - /recipe/fast
  - _self_

optim:
  lr: 7.7e-4
