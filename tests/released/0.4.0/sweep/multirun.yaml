hydra:
  run:
    dir: outputs/${oc.env:VGG_LAB_STAMP}_${hydra.job.name}_${folder_name:${hydra.job.override_dirname}}
  sweep:
    dir: sweep
    subdir: ${folder_name:${hydra.job.override_dirname}}
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: ${hydra.job.name}
    header: "Train or fine-tune a net, resume a run, or sweep settings.\n\n  python\
      \ -m vgg_lab.train experiment=quickstart\n  python -m vgg_lab.train model=vgg19\
      \ trainer.devices=4\n  python -m vgg_lab.train 'model.layers=[32,M,64,64,M]'\
      \ data=folder data.root=photos/\n  python -m vgg_lab.train experiment=finetune\
      \ weights=vgg16 data.root=photos/\n  python -m vgg_lab.train experiment=compress\
      \ weights=outputs/RUN speedup=12\n  python -m vgg_lab.train -m model=vgg11_bn,vgg16_bn\
      \ optimizer.lr=0.05,0.1 seed=0,1,2\n  python -m vgg_lab.train resume=outputs/RUN\n\
      \nYour own FOLDER/experiment/NAME.yaml needs --config-dir FOLDER.\nChoose from\
      \ these groups with group=option:\n\n$APP_CONFIG_GROUPS\n"
    footer: Add --cfg job to any command to see its settings without running it.
    template: '${hydra.help.header}

      Keys and their defaults:


      $CONFIG

      ${hydra.help.footer}

      '
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  env: {}
  mode: MULTIRUN
  searchpath: []
  callbacks:
    sweep:
      _target_: vgg_lab.launch.sweeping.SweepWatcher
  output_subdir: null
  overrides:
    hydra:
    - hydra.sweep.dir='sweep'
    - hydra.job.config.override_dirname.exclude_keys=['data','data.image_size','model.layers','model.hidden','model.dropout','data.batch_size','trainer.max_epochs','trainer','trainer.precision','optimizer','hydra.sweep.dir']
    - hydra.mode=MULTIRUN
    task:
    - data=digits
    - data.image_size=8
    - model.layers=[6,M,8]
    - model.hidden=[12]
    - model.dropout=0.1
    - data.batch_size=120
    - trainer.max_epochs=3
    - trainer=cpu
    - trainer.precision=32-true
    - optimizer=sgd
    - seed=0,1,2
  job:
    name: train
    chdir: null
    override_dirname: seed=0,1,2
    id: ???
    num: ???
    config_name: train
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: +
        exclude_keys:
        - data
        - data.image_size
        - model.layers
        - model.hidden
        - model.dropout
        - data.batch_size
        - trainer.max_epochs
        - trainer
        - trainer.precision
        - optimizer
        - hydra.sweep.dir
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: .
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: .
      schema: file
      provider: main
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      experiment: null
      ranking: null
      trainer: cpu
      scheduler: linear
      optimizer: sgd
      loss: cross_entropy
      data: digits
      model: vgg16_bn
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: none
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: basic
      hydra/launcher: basic
      hydra/output: default
  verbose: false
seed: 0
resume: null
weights: null
preprocessing: null
imports: []
freeze: null
trunk_lr_scale: 1.0
label_smoothing: null
balance_classes: false
progressive_resizing: null
repeat_hard_images: false
teacher: null
distillation:
  weight: 0.5
  temperature: 4.0
  cache: false
speedup: null
early_stopping: null
ema: null
compile: false
localization: null
objective: null
checkpoint:
  minutes: 5
  select: best
health:
  patience: 300
callbacks: {}
loggers: {}
module: {}
model:
  blocks: {}
  batch_norm: true
  width: 1.0
  activation: relu
  pool: flatten
  hidden:
  - 12
  dropout: 0.1
  init: identity
  layers:
  - 6
  - M
  - 8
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
  transforms: []
  augment:
    scale: null
    area: null
    shift: 1
    flip: false
    trivial: false
    color: 0.0
    cutout: 0
    mixup: 0.0
    cutmix: 0.0
    views: null
loss:
  _target_: torch.nn.CrossEntropyLoss
optimizer:
  _target_: torch.optim.SGD
  lr: 0.02
  momentum: 0.9
  nesterov: true
  weight_decay: 0.0005
scheduler:
  _target_: vgg_lab.training.schedules.Linear
  warmup: 0.03
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  max_epochs: 3
  max_steps: -1
  max_time: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  sync_batchnorm: false
  deterministic: false
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  log_every_n_steps: 25
  fast_dev_run: false
