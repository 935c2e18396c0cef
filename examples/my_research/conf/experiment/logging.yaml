# @package _global_
# A second logger, and callbacks.
defaults: [quickstart]
loggers:
  csv: {_target_: lightning.pytorch.loggers.CSVLogger, save_dir: logs}
callbacks:
  announce: {_target_: my_ideas.Announce}
  stop: {_target_: lightning.pytorch.callbacks.EarlyStopping, monitor: train/loss}
