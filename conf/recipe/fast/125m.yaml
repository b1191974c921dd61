# @package _global_
defaults:
  - /recipe/125m
  - /recipe/fast
  - _self_

optim:
  lr: 4.3e-3
