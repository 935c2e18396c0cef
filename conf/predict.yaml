defaults:
  - common
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

weights: null
preprocessing: null
imports: []
images: null
protocol: center
scales: null
threshold: null
trainer:
  accelerator: auto
  precision: auto

hydra:
  job:
    name: predict
  help:
    header: |
      Classify images; a localization model also predicts a box. Writes predictions.csv.

        python -m vgg_lab.predict weights=vgg16 images=cat.jpg
        python -m vgg_lab.predict weights=outputs/RUN images=photos/
        python -m vgg_lab.predict weights=model.onnx 'images=[a.jpg,more/*.png]'

      protocol: center, six_views, dense, multicrop or both.
      scales: short sides, such as [256,384,512].
