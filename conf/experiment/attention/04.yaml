# @package _global_
# Attention in 4 of the 48 layers, evenly spread.
defaults:
  - /experiment/attention/00

model:
  pattern: "MMMMMM*MMMMMMMMMMM*MMMMMMMMMMM*MMMMMMMMMMM*MMMMM"
