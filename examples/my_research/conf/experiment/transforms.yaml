# @package _global_
# torchvision's transforms, and one of your own.
defaults: [quickstart]
data:
  transforms:
    - {_target_: torchvision.transforms.v2.RandAugment, magnitude: 5}
    - {_target_: my_ideas.salt, share: 0.01}
