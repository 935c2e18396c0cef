# Arguments of Lightning's Trainer. Add any other with a +, as in +trainer.profiler=simple.
accelerator: auto
devices: 1  # GPUs; without any, processes that share the cores
num_nodes: 1
strategy: auto
precision: auto  # bf16-mixed if the hardware supports it; or 32-true, bf16-mixed, 16-mixed
max_epochs: 10
max_steps: -1
max_time: null  # seconds, or DD:HH:MM:SS
accumulate_grad_batches: 1
gradient_clip_val: null
sync_batchnorm: false
deterministic: false
limit_train_batches: null
limit_val_batches: null
limit_test_batches: null
log_every_n_steps: 25
fast_dev_run: false
