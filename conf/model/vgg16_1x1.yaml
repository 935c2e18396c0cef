# The paper's configuration C.
defaults: [base, _self_]
layers: [64, 64, M, 128, 128, M, 256, 256, 256k1, M, 512, 512, 512k1, M, 512, 512, 512k1, M]
