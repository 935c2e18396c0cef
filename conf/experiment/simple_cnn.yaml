# @package _global_
# The three-block tutorial, with its original hyperparameters.
defaults:
  - override /model: simple_cnn
  - override /optimizer: adam
  - override /scheduler: constant
model: {init: glorot}
data:
  batch_size: 64
  val_fraction: 0
  std: [0.2023, 0.1994, 0.2010]
  augment: {shift: 0, flip: false}
optimizer: {lr: 1.0e-3}
label_smoothing: 0.0
