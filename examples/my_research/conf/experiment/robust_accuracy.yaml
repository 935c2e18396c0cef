# @package _global_
# A custom metric, which also selects best.ckpt and ranks a sweep.
defaults: [quickstart]
module: {_target_: my_ideas.RobustAccuracy}
objective: robust_top1
trainer: {inference_mode: false}  # The attack needs gradients.
