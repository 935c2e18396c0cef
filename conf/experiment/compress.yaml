# @package _global_
# A smaller model for the task of the run in `weights=`: pruned to `speedup=`, then distilled.
defaults:
  - override /model: from_weights
  - override /data: from_weights
  - override /ranking: reconstruction
data: {resize_mode: null}  # as in the weights
teacher: ${oc.select:weights,null}
distillation: {cache: true}
optimizer: {lr: 0.03}
trainer: {max_epochs: 15}
