# Optuna, maximising the validation metric that `objective` names.
defaults: [optuna, _self_]
direction: maximize
n_trials: 20
n_jobs: 1
sampler:
  seed: 0  # so that a repeated sweep proposes the same trials, and skips the finished ones
