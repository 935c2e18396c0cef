# The backbone in `weights=`, and one linear layer on its last two stages, average-pooled.
defaults: [from_weights, _self_]
pool: multiscale
hidden: []
