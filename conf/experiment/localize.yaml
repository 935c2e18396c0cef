# @package _global_
# Box regression from a classifier's weights.
defaults:
  - override /model: from_weights
  - override /data: boxes
  - override /optimizer: adamw
  - override /scheduler: cosine
localization:
  per_class: true
  box_weight: 10.0
model: {hidden: [], pool: flatten}
data:
  batch_size: 8
  augment: {views: 8}
optimizer: {lr: 5.0e-6}
freeze: copied
checkpoint: {select: last}
trainer: {max_epochs: 24}
