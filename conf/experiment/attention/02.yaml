# @package _global_
# Attention in 2 of the 48 layers, evenly spread.
defaults:
  - /experiment/attention/00

model:
  pattern: "MMMMMMMMMMMM*MMMMMMMMMMMMMMMMMMMMMMM*MMMMMMMMMMM"
