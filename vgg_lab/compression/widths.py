"""Choosing layer widths under a budget of multiply-adds and parameters."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vgg_lab.compression.channels import Channels
from vgg_lab.models.cost import sum_costs
from vgg_lab.models.plan import plan_layers
from vgg_lab.models.spec import Architecture
from vgg_lab.models.vgg import VGG
from vgg_lab.utils.sizes import (
    Size,
)


def compute_error_curve(channels: Channels, order: Tensor) -> list[float]:
    """Return, for each width from 0, -log of the retained fraction of the effect on the logits.

    Channels are kept in `order`, and the pruned ones are estimated linearly from them.
    """
    factor = torch.linalg.cholesky(channels.covariance[order][:, order].double())
    gains = (factor * (channels.sensitivity[order][:, order].double() @ factor)).sum(0)
    return [torch.inf, *(-(gains.cumsum(0) / gains.sum()).log()).tolist()]


def replace_widths(architecture: Architecture, widths: Sequence[int]) -> Architecture:
    """Return `architecture` with batch norm, and `widths` for convolutions and hidden layers."""
    remaining = iter(widths)
    tokens = [re.sub(r"^\d+", lambda _: str(next(remaining)), str(t)) for t in architecture.layers]
    layers = [int(token) if token.isdigit() else token for token in tokens]
    return replace(architecture, layers=layers, hidden=list(remaining), width=1.0, batch_norm=True)


def choose_widths(
    model: VGG, error_curves: list[list[float]], size: Size, speedup: float
) -> list[int] | None:
    """Greedily narrow the layer with the least error per saving, until the budget is met.

    A smaller input saves no parameters, so their count must also fall, by `sqrt(speedup)`.
    Returns None if one channel per layer still exceeds the budget.
    """
    original_costs = sum_costs(model.plan.values())

    def compute_excess(widths: list[int]) -> float:
        architecture = replace_widths(model.architecture, widths)
        costs = sum_costs(plan_layers(architecture, size, len(model.class_names)))
        factors = {"multiply_adds": speedup, "parameters": speedup**0.5}
        return sum(max(0, costs[key] * factors[key] / original_costs[key] - 1) for key in factors)

    widths = [len(curve) - 1 for curve in error_curves]
    while excess := compute_excess(widths):
        candidates = []
        for index, (width, curve) in enumerate(zip(widths, error_curves, strict=True)):
            if width > 1:
                candidate = [*widths[:index], _reduce_width(width), *widths[index + 1 :]]
                saving = max(excess - compute_excess(candidate), 1e-12)
                candidates.append(((curve[candidate[index]] - curve[width]) / saving, candidate))
        if not candidates:
            return None
        widths = min(candidates)[1]
    return widths


def _reduce_width(width: int) -> int:
    """Return the next lower width. SIMD kernels process channels in blocks of 8 or 16."""
    step = 1 if width <= 8 else 8 if width <= 64 else 16 if width <= 512 else 128
    return (width - 1) // step * step
