# @package _global_
# The paper's second stage, S = 384, from weights=THE_256_RUN.
defaults:
  - paper_256
  - override /model: from_weights
data:
  resize: 384
  augment: {scale: 384}
optimizer: {lr: 0.001}
