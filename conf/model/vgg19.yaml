# The paper's configuration E.
defaults: [base, _self_]
layers: [64, 64, M, 128, 128, M, 256, 256, 256, 256, M, 512, 512, 512, 512, M, 512, 512, 512, 512, M]
