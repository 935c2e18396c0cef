defaults: [dataset, _self_]
train: {_target_: my_ideas.Shapes, count: 640, seed: 0}
test: {_target_: my_ideas.Shapes, count: 200, seed: 1}
