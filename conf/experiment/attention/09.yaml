# @package _global_
# Attention in 9 of the 48 layers, evenly spread.
defaults:
  - /experiment/attention/00

model:
  pattern: "MM*MMMMM*MMMM*MMMM*MMMMM*MMMM*MMMM*MMMMM*MMMM*MM"
