_target_: vgg_lab.training.schedules.Plateau
warmup: 0.0  # fraction of the total steps
patience: 3  # epochs without a better validation accuracy
gamma: 0.1
drops: 3
