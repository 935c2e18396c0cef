_target_: vgg_lab.compression.ranking.l1
