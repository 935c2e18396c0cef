# Whitening at stride 2, then three short stages. For 32-pixel images.
defaults: [base, _self_]
layers: [W, 64, 64, M, 160, 160, M, 256, 256]
batch_norm: true
pool: max
hidden: []
activation: gelu
