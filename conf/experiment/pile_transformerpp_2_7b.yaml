# @package _global_
# transformerpp_2_7b on 300B tokens of the Pile.
defaults:
  - override /model: transformerpp_2_7b
  - override /data: pile
