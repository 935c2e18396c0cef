defaults:
  - common
  - _self_
  - model: vgg16_bn
  - data: cifar10
  - loss: cross_entropy
  - optimizer: muon
  - scheduler: linear
  - trainer: auto
  - callbacks: default
  - ranking: null
  - experiment: null
  - debug: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

task: null  # multiclass, multilabel or regression; inferred where the labels are unambiguous
seed: 0
resume: null
weights: null
preprocessing: null
imports: []
freeze: null
trunk_lr_scale: 1.0
label_smoothing: null  # 0.1 with the default loss
balance_classes: auto  # true if the user's most frequent class has 4 times the images of the rarest
progressive_resizing: null  # such as [0.5, 0.75, 1]
repeat_hard_images: false
teacher: null
distillation:
  weight: 0.5
  temperature: 4.0
  cache: false  # score each training image once, instead of each crop
speedup: null  # for experiment=compress: the ratio of multiply-adds
early_stopping: null
ema: null
compile: false
cuda_graphs: auto
localization: null
objective: null  # the task's headline metric, or balanced_accuracy on imbalanced data
checkpoint:
  minutes: 5
  select: best
health:
  patience: 300
loggers: {}
module: {}

hydra:
  job:
    name: train
  help:
    header: |
      Train or fine-tune a model, resume a run, or sweep settings.

        python -m vgg_lab.train experiment=quickstart
        python -m vgg_lab.train model=vgg19 trainer.devices=4
        python -m vgg_lab.train 'model.layers=[32,M,64,64,M]' data=folder data.root=photos/
        python -m vgg_lab.train experiment=finetune weights=vgg16 data.root=photos/
        python -m vgg_lab.train experiment=compress weights=outputs/RUN speedup=12
        python -m vgg_lab.train -m model=vgg11_bn,vgg16_bn optimizer.lr=0.05,0.1 seed=0,1,2
        python -m vgg_lab.train resume=outputs/RUN

      Your own DIR/experiment/NAME.yaml needs --config-dir DIR.
      Choose from these groups with group=option:

      $APP_CONFIG_GROUPS
