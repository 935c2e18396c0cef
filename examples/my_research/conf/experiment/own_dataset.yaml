# @package _global_
# Your own Datasets, which conf/data/shapes.yaml names.
defaults:
  - quickstart
  - override /data: shapes
