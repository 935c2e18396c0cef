choices: {experiment: null, ranking: null, trainer: cpu, scheduler: linear, optimizer: sgd,
  loss: cross_entropy, data: digits, model: vgg16_bn}
weights: null
preprocessing: null
imports: []
model:
  layers: [6, M, 8]
  blocks: {}
  batch_norm: true
  width: 1.0
  activation: relu
  pool: flatten
  hidden: [12]
  dropout: 0.1
  init: identity
data:
  source: digits
  root: null
  batch_size: 120
  num_workers: null
  val_fraction: 0.1
  folds: null
  fold: null
  image_size: 8
  resize: null
  mean: null
  std: null
  white_level: null
  image_column: null
  label_column: null
  split_column: null
  image_folder: null
  label_pattern: null
  augment: {scale: null, area: null, shift: 1, flip: false, trivial: false, color: 0.0,
    cutout: 0, mixup: 0.0, cutmix: 0.0, views: null}
  transforms: []
  train: null
  val: null
  test: null
loss: {_target_: torch.nn.CrossEntropyLoss}
optimizer: {_target_: torch.optim.SGD, lr: 0.02, momentum: 0.9, nesterov: true, weight_decay: 0.0005}
scheduler: {_target_: vgg_lab.training.schedules.Linear, warmup: 0.03}
module: {}
trainer: {accelerator: cpu, precision: 32-true, devices: 1, num_nodes: 1, strategy: auto,
  max_epochs: 3, max_steps: -1, max_time: null, accumulate_grad_batches: 1, gradient_clip_val: null,
  sync_batchnorm: false, deterministic: false, limit_train_batches: null, limit_val_batches: null,
  limit_test_batches: null, log_every_n_steps: 25, fast_dev_run: false}
seed: 1
freeze: null
trunk_lr_scale: 1.0
label_smoothing: 0.1
balance_classes: false
progressive_resizing: null
repeat_hard_images: false
teacher: null
distillation: {weight: 0.5, temperature: 4.0, cache: false}
speedup: null
ranking: null
early_stopping: null
ema: null
compile: false
localization: null
objective: top1
checkpoint: {minutes: 5.0, select: best}
health: {patience: 300}
callbacks: {}
loggers: {}
