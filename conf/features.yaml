defaults:
  - common
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

weights: vgg16
preprocessing: null
imports: []
images: null
layers: null
pool: avg
descriptor: null
scales: null
svm: false
trainer:
  accelerator: auto
  precision: auto

hydra:
  job:
    name: features
  help:
    header: |
      Write the activations of named layers as .npy files, with the images' paths in paths.csv.

        python -m vgg_lab.features images=photos/ 'layers=[pool4,relu7]'
        python -m vgg_lab.features images=photos/ layers=conv5_3 pool=none
        python -m vgg_lab.features images=photos/ descriptor=average 'scales=[256,384]' svm=true

      layers: by default, the input of the last layer. pool: avg, max, or none for feature maps.
      descriptor: the paper's dense multi-scale descriptor instead: average or stack over scales.
      svm: fit and score a linear SVM; images must then be class directories or a CSV file.
