seed: 0
weights: null
preprocessing: null
freeze: null
trunk_lr_scale: 1.0
label_smoothing: 0.1
balance_classes: false
early_stopping: 3
ema: 0.9
compile: false
localization: null
objective: top1
checkpoint: {minutes: 5, select: best}
health: {patience: 300}
callbacks: {}
model:
  batch_norm: true
  width: 1.0
  activation: relu
  pool: flatten
  hidden: [12]
  dropout: 0.1
  init: identity
  layers: [6, M, 8]
data:
  source: digits
  root: null
  batch_size: 120
  num_workers: null
  val_fraction: 0.1
  image_size: 8
  resize: null
  mean: null
  std: null
  augment: {scale: null, area: null, shift: 1, flip: false, color: 0.0, cutout: 0,
    mixup: 0.0, cutmix: 0.0, views: null}
optimizer: {_target_: torch.optim.SGD, lr: 0.02, momentum: 0.9, nesterov: true, weight_decay: 0.0005}
scheduler: {_target_: vgg_lab.training.schedules.Linear, warmup: 0.03}
trainer: {accelerator: cpu, devices: 1, num_nodes: 1, strategy: auto, precision: 32-true,
  max_epochs: 3, max_steps: -1, max_time: null, accumulate_grad_batches: 1, gradient_clip_val: null,
  sync_batchnorm: false, deterministic: false, limit_train_batches: null, limit_val_batches: null,
  limit_test_batches: null, log_every_n_steps: 25, fast_dev_run: false}
choices: {experiment: null, trainer: cpu, scheduler: linear, optimizer: sgd, data: digits,
  model: vgg16_bn}
