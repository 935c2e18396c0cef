# @package _global_
# A loss of your own.
defaults: [quickstart]
loss: {_target_: my_ideas.poly_loss, epsilon: 2.0}
