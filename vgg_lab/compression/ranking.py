"""Ranking functions, which score a layer's channels. Pruning keeps the highest scores."""

from collections.abc import Callable

import torch
from torch import Tensor

from vgg_lab.compression.channels import Channels
from vgg_lab.utils.errors import UserError

Ranking = Callable[[Channels], Tensor]

MAX_GREEDY_STEPS = 512  # The remaining channels of a wider layer are ranked in one step.


def reconstruction(channels: Channels) -> Tensor:
    """Greedily select the channel that most reduces the logits' reconstruction error."""
    residual = channels.covariance.clone()  # not explained by the selected channels
    weighted, min_variance = channels.sensitivity @ residual, 1e-3 * residual.diagonal()
    scores = torch.zeros(len(residual))
    for step in range(min(len(residual), MAX_GREEDY_STEPS)):
        gains = (residual * weighted).sum(0) / residual.diagonal().maximum(min_variance)
        best = int(gains.masked_fill(scores > 0, -torch.inf).argmax())
        scores[best] = len(residual) - step + 1
        row = residual[best] / residual[best, best]
        weighted.addr_(weighted[:, best].clone(), row, alpha=-1)
        residual.addr_(residual[:, best].clone(), row, alpha=-1)
    return scores.where(scores > 0, gains / gains.max().clamp(min=1e-30))


def l1(channels: Channels) -> Tensor:
    """Score by the L1 norm of each channel's weights (Li et al., 2017)."""
    return channels.weight.flatten(1).abs().sum(1)


def bn_scale(channels: Channels) -> Tensor:
    """Score by the absolute batch norm scale (Liu et al., 2017), or a hidden unit's std."""
    if channels.norm is not None:
        return channels.norm.get_parameter("weight").detach().abs()
    if channels.weight.ndim > 2:
        raise UserError("ranking=bn_scale needs a model with batch norm. Choose another ranking.")
    return channels.covariance.diagonal().sqrt()


def taylor(channels: Channels) -> Tensor:
    """Score by the first-order change of the loss (Molchanov et al., 2017)."""
    return channels.taylor


def sort_channels(ranking: Ranking, channels: Channels) -> Tensor:
    """Return the indices of a layer's channels by descending score."""
    scores, count = ranking(channels), len(channels.weight)
    if not isinstance(scores, Tensor) or scores.shape != (count,) or scores.isnan().any():
        raise UserError(f"ranking must return a tensor of {count} numbers for {channels.name}.")
    return scores.argsort(descending=True, stable=True)
