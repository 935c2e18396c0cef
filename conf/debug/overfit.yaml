# @package _global_
# Repeats one batch. If the model, the loss and the optimizer work, train/loss approaches 0.
callbacks:
  overfit: {_target_: vgg_lab.callbacks.overfit.RepeatFirstBatch}
label_smoothing: 0
early_stopping: null
trainer: {max_epochs: -1, max_steps: 100, limit_val_batches: 0, limit_test_batches: 0, log_every_n_steps: 10}
