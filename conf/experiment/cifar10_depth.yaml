# @package _global_
# The paper's models at a quarter of their width. Sweep it over model=.
defaults:
  - override /model: vgg16
model: {width: 0.25}
trainer: {max_epochs: 4}
