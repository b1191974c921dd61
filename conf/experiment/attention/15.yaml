# @package _global_
# Attention in 15 of the 48 layers, evenly spread.
defaults:
  - /experiment/attention/00

model:
  pattern: "M*MM*MMM*MM*MM*MM*MM*MMM*MM*MM*MM*MM*MMM*MM*MM*M"
