# @package _global_
# Attention in 1 of the 48 layers, evenly spread.
defaults:
  - /experiment/attention/00

model:
  pattern: "MMMMMMMMMMMMMMMMMMMMMMMM*MMMMMMMMMMMMMMMMMMMMMMM"
