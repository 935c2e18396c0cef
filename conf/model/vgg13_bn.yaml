# The paper's configuration B, with batch norm.
defaults: [base, _self_]
layers: [64, 64, M, 128, 128, M, 256, 256, M, 512, 512, M, 512, 512, M]
batch_norm: true
