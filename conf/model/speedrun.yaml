# Whitening at full size, then four short stages. For 32-pixel images.
defaults: [base, _self_]
layers: [Ws1, 32, M, 96, 96, M, 256, 256, M, 320, 320]
batch_norm: true
pool: max
hidden: []
activation: silu
