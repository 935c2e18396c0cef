_target_: vgg_lab.compression.ranking.reconstruction
