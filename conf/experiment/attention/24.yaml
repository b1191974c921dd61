# @package _global_
# Attention in 24 of the 48 layers, evenly spread.
defaults:
  - /experiment/attention/00

model:
  pattern: "M*M*M*M*M*M*M*M*M*M*M*M*M*M*M*M*M*M*M*M*M*M*M*M*"
