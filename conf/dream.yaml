defaults:
  - common
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

weights: vgg16
preprocessing: null
imports: []
images: null
layer: null
filter: null
size: 512
steps: 10
octaves: 4
seed: 0
trainer:
  accelerator: auto
  precision: auto

hydra:
  job:
    name: dream
  help:
    header: |
      DeepDream: maximize a layer's activations on an image. Without images=, start from noise.

        python -m vgg_lab.dream images=photo.jpg layer=relu4_3
        python -m vgg_lab.dream layer=conv5_1 filter=7 size=256 steps=30

      size: the long side of the result. steps: per octave.
      filter: the index of one of the layer's channels; by default all channels.
