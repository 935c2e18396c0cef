_target_: vgg_lab.compression.ranking.bn_scale
