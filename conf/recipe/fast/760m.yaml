# @package _global_
defaults:
  - /recipe/760m
  - /recipe/fast
  - _self_

optim:
  lr: 1.2e-3
