# @package _global_
defaults:
  - /recipe/8b
  - /recipe/fast
  - _self_

optim:
  lr: 3.4e-4
