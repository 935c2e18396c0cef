defaults:
  - common
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

weights: vgg16
preprocessing: null
imports: []
images: null
label: null
layer: null
trainer:
  accelerator: auto
  precision: auto

hydra:
  job:
    name: explain
  help:
    header: |
      Draw a Grad-CAM heatmap, and a layer's feature maps with its receptive field.

        python -m vgg_lab.explain images=cat.jpg
        python -m vgg_lab.explain weights=outputs/RUN images=photos/ label=bees layer=relu3_3

      label: the class to explain; by default the predicted one.
      layer: the layer whose feature maps are drawn; by default a middle layer.
