# @package _global_
# The paper's losses on fewer tokens: see docs/training.md. model.d_model adds a file from fast/.
defaults:
  - override /optim: muon

optim:
  schedule: wsd
  decay_share: 0.4
  weight_decay_roles: [linear, embedding, lm_head]
  options:
    momentum: 0.9
