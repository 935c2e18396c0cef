# @package _global_
# A whole net of your own.
defaults:
  - quickstart
  - override /model: custom
model: {_target_: my_ideas.TwoLayerNet, width: 16}
