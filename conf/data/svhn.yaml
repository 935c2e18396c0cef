# SVHN's cropped digits. Downloaded on first use, unless data.root has a copy.
defaults: [base, _self_]
source: svhn
val_fraction: 0.1
augment: {shift: 2}
