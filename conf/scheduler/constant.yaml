_target_: vgg_lab.training.schedules.Schedule
warmup: 0.0  # fraction of the total steps
