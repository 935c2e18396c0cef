# MNIST, upsampled from 28x28. Downloaded on first use, unless data.root has a copy.
defaults: [base, _self_]
source: mnist
val_fraction: 0.1
augment: {shift: 2}
