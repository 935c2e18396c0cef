# The keys of every model. Each model's file adds its `layers`.
blocks: {}  # custom tokens for the layer list, each with a _target_
batch_norm: false
width: 1.0  # multiplies every convolution's and hidden layer's width
activation: relu  # relu, gelu or silu
pool: flatten  # the pooling before the head: flatten, avg, max or multiscale
hidden: [4096, 4096]
dropout: 0.5
init: identity  # identity, he, glorot or paper
