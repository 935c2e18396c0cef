# @package _global_
# A small net that also learns from a trained one. Add teacher=RUN.
defaults: [quickstart]
model: {width: 0.25}
teacher: ???
distillation: {weight: 0.8, temperature: 2.0}
