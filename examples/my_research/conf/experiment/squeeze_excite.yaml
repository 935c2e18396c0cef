# @package _global_
# Blocks of your own, and of torch's, as tokens in the layer list.
defaults: [quickstart]
model:
  layers: [32, 32, SE, M, 64, GN, M, 128]
  blocks:
    SE: {_target_: my_ideas.SqueezeExcite, width: CHANNELS}
    GN: {_target_: torch.nn.GroupNorm, num_groups: 8, num_channels: CHANNELS}
