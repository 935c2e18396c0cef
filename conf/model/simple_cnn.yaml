# The three-block model of many CIFAR-10 tutorials.
defaults: [base, _self_]
layers: [32, M, 64, M, 128, M]
hidden: []
