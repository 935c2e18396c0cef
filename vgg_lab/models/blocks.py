"""Users' own modules as tokens of a layer list."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from vgg_lab.models.safe_import import build_module
from vgg_lab.models.spec import Layer
from vgg_lab.models.tracing import trace
from vgg_lab.utils.errors import UserError


def make_block(
    token: str, description: Mapping[str, Any], shape: tuple[int, ...]
) -> tuple[nn.Module, tuple[int, ...], int]:
    """Return a block for maps of this shape, with the shape of its output and its multiply-adds."""
    key = f"model.blocks.{token}"
    with torch.device("cpu"):  # Only the block's own constructor knows its starting values.
        module = build_module(key, description, channels=shape[0])
        if not isinstance(module, nn.Module):
            raise UserError(f"{key} needs a _target_, the dotted name of an nn.Module class.")
        output_shape, multiply_adds = trace(key, module, shape)
    if len(output_shape) != 3:
        raise UserError(
            f"{key} must return feature maps (N, C, H, W), but returns (N, *{output_shape})."
        )
    return module, output_shape, multiply_adds


def plan_block(
    name: str, token: str, description: Mapping[str, Any], previous_layer: Layer
) -> Layer:
    """Return the geometry of a block that follows the layer `previous_layer`."""
    with torch.random.fork_rng(devices=[]):
        module, (channels, *spatial_size), multiply_adds = make_block(
            token, description, previous_layer.shape
        )
    layer = previous_layer.create_next(
        name,
        "block",
        channels,
        stride=max(1, round(previous_layer.spatial_size[0] / spatial_size[0])),
    )
    parameters = sum(parameter.numel() for parameter in module.parameters())
    return replace(
        layer,
        spatial_size=tuple(spatial_size),
        block=(token, previous_layer.shape, parameters, multiply_adds),
    )
