# Any nn.Module that takes num_classes: add +model._target_=my_module.MyModel, and its arguments.
{}
