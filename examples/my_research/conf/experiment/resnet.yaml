# @package _global_
# A baseline from timm.
defaults:
  - quickstart
  - override /model: timm
model: {name: resnet18}
