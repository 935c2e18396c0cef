# @package _global_
# Handwritten digits in seconds, with no download.
defaults:
  - override /model: tiny
  - override /data: digits
data: {image_size: 16, batch_size: 64}
trainer: {max_epochs: 10}
