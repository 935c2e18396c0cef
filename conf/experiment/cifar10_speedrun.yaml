# @package _global_
# A short run to compare with airbench94. It holds out 500 images, only for calibration.
defaults:
  - override /model: speedrun
data:
  batch_size: 256
  val_fraction: 0.01
  augment: {shift: 3}
optimizer: {lr: 0.12}
label_smoothing: 0.2
progressive_resizing: [0.5, 0.75, 0.75, 1, 1]
repeat_hard_images: true
checkpoint: {select: last}
trainer: {max_epochs: 12}
