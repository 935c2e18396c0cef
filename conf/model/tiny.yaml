# For quick trials.
defaults: [base, _self_]
layers: [32, 32, M, 64, 64, M, 128]
batch_norm: true
pool: max
hidden: []
