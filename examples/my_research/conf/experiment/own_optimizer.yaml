# @package _global_
# An optimizer made by a function, and one of torch's schedulers.
defaults: [quickstart]
optimizer: {_target_: my_ideas.adam_without_momentum, lr: 0.003}
scheduler: {_target_: torch.optim.lr_scheduler.CosineAnnealingLR, T_max: TOTAL_STEPS}
