# The model in `weights=`. A key that is set overrides the stored value.
layers: null
blocks: null
batch_norm: null
width: null
activation: null
pool: null
hidden: null
dropout: null
init: identity
