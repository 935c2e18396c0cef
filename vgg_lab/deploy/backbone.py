"""A VGG's convolutional layers as the backbone of another model."""

from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor, nn

from vgg_lab.checkpoints.loading import load_model
from vgg_lab.models.vgg import VGG, require_vgg


class Backbone(nn.Module):
    """Maps float RGB in [0, 1], of any size, to feature maps by name."""

    def __init__(self, model: VGG, layers: Sequence[str]) -> None:
        super().__init__()
        self.net = model.truncate_after(layers)  # Saved state dicts have this key prefix.
        self.channels = {name: model.plan[name].channels for name in layers}
        self.strides = {name: model.plan[name].total_stride for name in layers}
        self.out_channels = self.channels[layers[-1]]  # torchvision's detectors read this

    def forward(self, images: Tensor) -> OrderedDict[str, Tensor]:
        return OrderedDict(self.net.taps(images, list(self.channels)))


def feature_trunk(
    weights: VGG | str | Path = "vgg16", layers: str | Sequence[str] | None = None
) -> Backbone:
    """Return a trainable copy of a model's backbone, which outputs feature maps by layer name.

    Args:
        weights: A model, or any `weights` argument of `load_model`.
        layers: The layers to return. By default, the ReLU of the last convolution.
    """
    model = weights if isinstance(weights, nn.Module) else load_model(weights)
    model = require_vgg(model, "feature_trunk")
    layers = [layers] if isinstance(layers, str) else layers
    return Backbone(model, layers or [model.get_activation_layers()[-1].name]).train(model.training)
