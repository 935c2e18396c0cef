# Downloaded on first use, unless data.root has a copy.
defaults: [base, _self_]
source: cifar10
val_fraction: 0.1
augment: {shift: auto, flip: alternate}
