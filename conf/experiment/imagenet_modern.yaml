# @package _global_
# Batch norm, warm-up and cosine, random resized crops, MixUp or CutMix, weight averaging.
defaults:
  - override /data: imagenet
  - override /optimizer: sgd
  - override /scheduler: cosine
data:
  augment: {scale: null, area: [0.08, 1.0], color: 0.0, mixup: 0.2, cutmix: 1.0}
optimizer: {lr: 0.1, weight_decay: 5.0e-5}
ema: 0.9998
trainer: {max_epochs: 120}
