defaults:
  - common
  - data: from_weights
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

weights: null
preprocessing: null
imports: []
split: null
protocol: center
scales: null
limit: null
recall: null
precision: null
data:
  val_fraction: null  # as in training
trainer:
  accelerator: auto
  precision: auto
  devices: 1

hydra:
  job:
    name: evaluate
  help:
    header: |
      Evaluate a model, or an ensemble, on labelled images.

        python -m vgg_lab.evaluate weights=outputs/RUN
        python -m vgg_lab.evaluate 'weights=[outputs/A,outputs/B]' trainer.devices=2
        python -m vgg_lab.evaluate weights=vgg16 data=imagenet data.root=DIR protocol=dense

      split: train, val, test or all; by default test, or else val, or else all of a new dataset.
      The weights' training images are excluded, except from train and all.
      protocol: center, six_views, dense, multicrop or both.
      scales: short sides, such as [256,384,512].
      limit: the maximum number of images, sampled evenly from the split.
      recall, precision: choose thresholds on val that reach this, such as 0.95 or {defect:0.95}.
