# The dataset that the weights were trained on.
defaults: [base, _self_]
