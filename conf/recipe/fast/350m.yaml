# @package _global_
defaults:
  - /recipe/350m
  - /recipe/fast
  - _self_

optim:
  lr: 2.3e-3
