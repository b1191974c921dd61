# @package _global_
defaults:
  - /recipe/tiny
  - /recipe/fast
  - _self_

optim:
  lr: 2.4e-2
