defaults:
  - common
  - _self_
  - data: folder
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

task: null
seed: 0
weights: null
preprocessing: null
imports: []
trainer:
  accelerator: auto
  precision: auto

hydra:
  job:
    name: check_data
  help:
    header: |
      Count a dataset's classes and image sizes, find unreadable files and duplicates, and draw
      augmented samples. Exits non-zero if a file is unreadable or is in two splits.

        python -m vgg_lab.check_data data.root=photos/
        python -m vgg_lab.check_data data=imagenet data.root=DIR
        python -m vgg_lab.check_data weights=outputs/RUN  # also ranks likely label errors
