# @package _global_
# hybrid_8b on 300B tokens of the Pile.
defaults:
  - override /model: hybrid_8b
  - override /data: pile
