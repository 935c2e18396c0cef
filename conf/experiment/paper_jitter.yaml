# @package _global_
# The paper's last stage, S from 256 to 512, from weights=THE_384_RUN.
defaults:
  - paper_384
data:
  augment: {scale: [256, 512]}
