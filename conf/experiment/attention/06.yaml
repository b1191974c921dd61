# @package _global_
# Attention in 6 of the 48 layers, evenly spread.
defaults:
  - /experiment/attention/00

model:
  pattern: "MMMM*MMMMMMM*MMMMMMM*MMMMMMM*MMMMMMM*MMMMMMM*MMM"
