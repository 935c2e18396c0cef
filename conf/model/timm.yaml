# One of timm's models, by name. Add its other arguments with a +, as in +model.drop_rate=0.1.
_target_: timm.create_model
name: resnet18
pretrained: false
