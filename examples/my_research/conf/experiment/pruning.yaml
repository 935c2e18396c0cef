# @package _global_
# Each epoch sets a fifth of the remaining weights to zero.
defaults: [quickstart]
callbacks:
  prune:
    _target_: lightning.pytorch.callbacks.ModelPruning
    pruning_fn: l1_unstructured
    amount: 0.2
    parameter_names: [weight]
    use_global_unstructured: false
    use_lottery_ticket_hypothesis: false
checkpoint: {select: last}
trainer: {max_epochs: 4}
