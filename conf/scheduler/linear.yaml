_target_: vgg_lab.training.schedules.Linear
warmup: 0.03  # fraction of the total steps
