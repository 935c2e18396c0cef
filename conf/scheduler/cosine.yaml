_target_: vgg_lab.training.schedules.Cosine
warmup: 0.05  # fraction of the total steps
