# @package _global_
# CIFAR-100 with fewer than 45 million multiply-adds. It holds out 500 images, only for calibration.
defaults:
  - override /model: speedrun
  - override /data: cifar100
model:
  layers: [Ws1, 32, M, 96, M, 144, 144, M, 256, 1024k1]
  pool: avg
data:
  batch_size: 256
  val_fraction: 0.01
  augment: {shift: 3, trivial: true}
optimizer: {lr: 0.08}
label_smoothing: 0.2
progressive_resizing: [0.5, 0.75, 0.75, 1, 1, 1]
checkpoint: {select: last}
trainer: {max_epochs: 40}
