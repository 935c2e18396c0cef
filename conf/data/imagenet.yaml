# ILSVRC 2012, with the paper's multi-scale augmentation.
defaults: [base, _self_]
source: imagenet
batch_size: 256
val_fraction: 0.01
augment: {scale: [256, 512], flip: true, color: 0.1}
