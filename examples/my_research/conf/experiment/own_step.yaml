# @package _global_
# A subclass of Classifier, for an idea that changes the training step.
defaults: [quickstart]
module: {_target_: my_ideas.ConfidencePenalty, beta: 0.2}
