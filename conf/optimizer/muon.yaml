_target_: vgg_lab.training.muon.Muon
# The relative update size for convolution weights that batch norm follows.
lr: auto  # 0.1, and less in runs of more than 1,000 steps
momentum: 0.6
weight_decay: 0.0  # of fully connected layers; convolution weights keep their norm
