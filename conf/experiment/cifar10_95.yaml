# @package _global_
# The speed run with stronger augmentation, for three times as long: half of airbench95's FLOPs.
defaults: [cifar10_speedrun, _self_]
model:
  layers: [Ws1, 48, M, 96, 96, M, 224, 224, M, 320, 512k1]
  pool: avg
data:
  augment: {trivial: true}
optimizer: {lr: 0.09}
trainer: {max_epochs: 36}
