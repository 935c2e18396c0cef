"""Weight initialization."""

from collections.abc import Collection

import torch
from torch import nn

from vgg_lab.models.vgg import VGG
from vgg_lab.utils.errors import require_choice

SCHEMES = ("identity", "he", "glorot", "paper")


@torch.no_grad()
def initialize(model: VGG, scheme: str, skip: Collection[str] = ()) -> None:
    """Initialise all layers except those in `skip`.

    `identity` starts each convolution near a copy of its input. The signal then survives any
    depth, so plain VGG19 learns from the first steps.
    """
    require_choice("model.init", scheme, SCHEMES)
    for name, module in model.layers.items():
        if name in skip or model.plan[name].block:  # A block has initialised itself.
            continue
        if isinstance(module, nn.BatchNorm2d):
            module.reset_parameters()
        if not isinstance(module, nn.Conv2d | nn.Linear):
            continue
        assert module.bias is not None
        module.bias.zero_()
        if scheme == "glorot":
            nn.init.xavier_uniform_(module.weight)
        elif scheme == "paper":
            nn.init.normal_(module.weight, std=0.01)
        else:
            nn.init.kaiming_uniform_(module.weight, nonlinearity="relu")
            if name == model.last_layer.name:
                module.weight.mul_(0.05)
                module.weight[len(model.class_names) :] = 0  # noise in a box would never train away
        if scheme == "identity" and isinstance(module, nn.Conv2d) and module.in_channels > 3:
            diagonal_block = module.weight[: module.in_channels]
            center = module.kernel_size[0] // 2
            diagonal_block.mul_(0.1)[:, :, center, center].diagonal().add_(0.9)
