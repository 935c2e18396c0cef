# The paper's configuration A-LRN.
defaults: [base, _self_]
layers: [64, LRN, M, 128, M, 256, 256, M, 512, 512, M, 512, 512, M]
