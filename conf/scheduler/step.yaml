_target_: vgg_lab.training.schedules.Step
warmup: 0.0  # fraction of the total steps
milestones: [30, 60]  # epochs
gamma: 0.1
