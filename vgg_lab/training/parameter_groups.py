"""Sorting a module's parameters into groups for the optimizer."""

import itertools
from collections.abc import Collection
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from vgg_lab.models.base import ImageModel
from vgg_lab.models.vgg import VGG
from vgg_lab.models.wrapper import ModuleWrapper

_NORMS = (_BatchNorm, nn.GroupNorm, nn.LayerNorm, nn.InstanceNorm2d, nn.RMSNorm)


def build_parameter_groups(
    module: nn.Module, backbone: Collection[nn.Parameter] = (), backbone_lr_scale: float = 1.0
) -> list[dict[str, Any]]:
    """Return the trainable parameters, grouped by their `kind` and by their `lr_scale`.

    The kinds are "filters", "normalized_filters" (which batch norm follows), "matrices", "norms"
    and "biases" (with all that is of no other kind). The last two get no weight decay.

    Args:
        module: Any module.
        backbone: The parameters whose learning rate is multiplied by `backbone_lr_scale`.
        backbone_lr_scale: That factor.
    """
    scales, seen = dict.fromkeys(backbone, backbone_lr_scale), set()
    groups: dict[tuple[str, float], list[nn.Parameter]] = {}
    owners = [
        submodule for submodule in module.modules() if list(submodule.parameters(recurse=False))
    ]
    for owner, following in itertools.pairwise([*owners, None]):
        assert owner is not None
        # Pruning moves a weight behind its bias, and a resumed run needs the same order.
        named = sorted(owner.named_parameters(recurse=False), key=lambda item: item[0] == "bias")
        for _, parameter in named:
            if parameter.requires_grad and parameter not in seen:
                seen.add(parameter)
                key = _classify_parameter(parameter, owner, following), scales.get(parameter, 1.0)
                groups.setdefault(key, []).append(parameter)
    return [
        {"params": parameters, "kind": kind, "lr_scale": scale}
        | ({"weight_decay": 0.0} if kind in ("norms", "biases") else {})
        for (kind, scale), parameters in groups.items()
    ]


def get_backbone_parameters(model: ImageModel) -> list[nn.Parameter]:
    """Return the parameters before a VGG's classifier, or before another model's last layer."""
    if isinstance(model, VGG):
        names = model.get_layer_names(stop=model.backbone_end.name)
        return [parameter for name in names for parameter in model.layers[name].parameters()]
    assert isinstance(model, ModuleWrapper)
    last = model.get_last_layer_name()
    return [value for name, value in model.named_parameters() if name.rpartition(".")[0] != last]


def _classify_parameter(
    parameter: nn.Parameter, owner: nn.Module, following: nn.Module | None
) -> str:
    if isinstance(owner, _NORMS):
        return "norms"
    if isinstance(owner, nn.Conv2d | nn.ConvTranspose2d) and parameter.ndim == 4:
        return "normalized_filters" if isinstance(following, _BatchNorm) else "filters"
    return "matrices" if parameter.ndim == 2 else "biases"
