defaults:
  - common
  - _self_
  - model: vgg16_bn
  - data: cifar10
  - loss: null  # These groups are listed so that every experiment composes.
  - optimizer: null
  - scheduler: null
  - trainer: null
  - ranking: null
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

classes: null
picture: null

hydra:
  job:
    name: summary
  run:
    dir: .
  help:
    header: |
      Print each layer's output shape, parameters, multiply-adds and receptive field. Needs no data.

        python -m vgg_lab.summary model=vgg16 data=imagenet
        python -m vgg_lab.summary experiment=cifar10_fast
        python -m vgg_lab.summary 'model.layers=[32,M,64,M]' classes=5 picture=net.png

      classes: the number of classes, if the dataset does not define it. picture: a PNG file to write.
