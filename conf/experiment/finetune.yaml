# @package _global_
# A small new head on a pretrained backbone, for a few hundred images on a CPU.
defaults:
  - override /model: pooled
  - override /data: folder
  - override /optimizer: adamw
  - override /scheduler: cosine
data:
  augment: {area: null, flip: auto, views: 2}
optimizer: {lr: 3.0e-3}
freeze: copied
trunk_lr_scale: 0.01
trainer: {max_epochs: 20}
