defaults:
  - common
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

weights: null
preprocessing: null
imports: []
format: onnx
int8: false
images: null
threshold: null
pipeline: false

hydra:
  job:
    name: export
  help:
    header: |
      Export a model, then run the exported file and compare its outputs with the model's.

        python -m vgg_lab.export weights=outputs/RUN
        python -m vgg_lab.export weights=vgg16 int8=true images=photos/
        python -m vgg_lab.export weights=outputs/RUN format=pt2

      format: onnx, pt2 (torch.export) or torchvision (a state dict).
      int8: quantise the ONNX file. images: representative inputs, split between calibration and
      verification. By default, the run's training images.
