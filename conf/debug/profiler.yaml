# @package _global_
# Prints the time of each hook over 50 steps. trainer.profiler=pytorch lists operators instead.
early_stopping: null
trainer: {max_epochs: -1, max_steps: 50, limit_val_batches: 0, limit_test_batches: 0, profiler: simple}
