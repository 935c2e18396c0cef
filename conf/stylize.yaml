defaults:
  - common
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

weights: vgg16
preprocessing: null
imports: []
content: null
style: null
size: 512
steps: 40
strength: 1.0
keep_colors: false
content_layer: null
style_layers: null
trainer:
  accelerator: auto
  precision: auto

hydra:
  job:
    name: stylize
  help:
    header: |
      Transfer the style of one image to another (Gatys et al.), coarse to fine.

        python -m vgg_lab.stylize content=photo.jpg style=painting.jpg
        python -m vgg_lab.stylize content=photo.jpg style=painting.jpg strength=3 keep_colors=true

      size: the long side of the result. steps: per pyramid level.
      content_layer, style_layers: by default relu4_2, and each stage's first ReLU.
