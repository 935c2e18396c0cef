_target_: vgg_lab.training.losses.FocalLoss
gamma: 2.0
label_smoothing: 0.0
