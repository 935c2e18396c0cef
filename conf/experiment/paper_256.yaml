# @package _global_
# The paper's first stage, S = 256. Train vgg11 first, then deeper models with weights=THAT_RUN.
defaults:
  - override /model: vgg11
  - override /data: imagenet
  - override /optimizer: sgd
  - override /scheduler: plateau
model: {init: paper}
data:
  mean: [0.485, 0.458, 0.408]
  std: [0.00392156862745, 0.00392156862745, 0.00392156862745]  # so inputs span 255
  augment: {scale: 256}
optimizer: {lr: 0.01, nesterov: false}
label_smoothing: 0.0
trainer: {max_epochs: 74}
