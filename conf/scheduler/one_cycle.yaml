_target_: torch.optim.lr_scheduler.OneCycleLR
max_lr: ${optimizer.lr}
total_steps: TOTAL_STEPS
pct_start: 0.3  # the fraction of the total steps in which the learning rate rises
