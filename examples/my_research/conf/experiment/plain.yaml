# @package _global_
# The same net without the squeeze-and-excitation block, to compare with.
defaults: [squeeze_excite]
model:
  layers: [32, 32, M, 64, GN, M, 128]
