# @package _global_
# CIFAR-10 in four short epochs. It holds out 500 images, only for calibration.
defaults:
  - override /model: fast
data:
  batch_size: 256
  val_fraction: 0.01
  augment: {shift: 0}
label_smoothing: 0.2
checkpoint: {select: last}
trainer: {max_epochs: 4}
