# @package _global_
# A common tutorial recipe that stays at 10% accuracy: VGG16 without batch norm, Glorot, Adam at 1e-3.
defaults:
  - override /model: vgg16
  - override /optimizer: adam
  - override /scheduler: constant
model: {init: glorot, dropout: 0.0}
data:
  batch_size: 64
  mean: [0, 0, 0]
  std: [1, 1, 1]
  augment: {shift: 0, flip: false}
optimizer: {lr: 1.0e-3, eps: 1.0e-7}
label_smoothing: 0.0
