"""Per-channel statistics of each layer: covariance, and the sensitivity of the logits."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vgg_lab.data.batch import Batch
from vgg_lab.models.vgg import VGG
from vgg_lab.tasks.registry import get_task

PIXELS_PER_BATCH = 4 * 224 * 224
MAX_ROWS = 2**15  # More positions than this add little to the statistics of a layer.


@dataclass
class Channels:
    """The C channels of a convolution or units of a hidden layer, as inputs of the next layer.

    Attributes:
        name: The layer's name, such as `conv3_1`.
        weight: Its weights, with one filter or row for each channel.
        norm: The batch norm that follows it, if there is one.
        covariance: The (C, C) covariance of the channels, after the activation and any pool.
        sensitivity: The (C, C) mean products of the logits' gradients with respect to them.
        taylor: For each channel, the first-order change of an image's loss if it were removed.
    """

    name: str
    weight: Tensor
    norm: nn.Module | None
    covariance: Tensor
    sensitivity: Tensor
    taylor: Tensor


def measure_channels(model: VGG, images: Tensor, labels: Tensor) -> list[Channels]:
    """Measure every convolution and hidden layer by forward and backward passes on `images`."""
    statistics: dict[str, Channels] = {}  # by the layer whose output is measured
    names = [name for name, layer in model.plan.items() if layer.kind in ("conv", "linear")]
    for name, next_name in itertools.pairwise(names):
        block = model.get_layer_names(name, next_name)
        by_kind = {model.plan[layer].kind: layer for layer in reversed(block)}
        weight = model.layers[name].get_parameter("weight").detach()
        norm = model.layers[by_kind["norm"]] if "norm" in by_kind else None
        covariance, sensitivity = torch.zeros(2, len(weight), len(weight))
        channels = Channels(name, weight, norm, covariance, sensitivity, torch.zeros(len(weight)))
        statistics[by_kind.get("pool", by_kind["activation"])] = channels
    task = get_task(model)
    means = [torch.zeros_like(channels.taylor) for channels in statistics.values()]
    batch_size = max(1, PIXELS_PER_BATCH // images[0, 0].numel())
    for batch, targets in zip(images.split(batch_size), labels.split(batch_size), strict=True):
        features = model.taps(batch.detach().requires_grad_(), [*statistics, names[-1]])
        *outputs, logits = features.values()
        # In expectation, a random projection has the summed squared gradients of all logits.
        projection = torch.randn(logits.shape)
        if model.task_name == "multiclass":  # Softmax ignores a common shift.
            projection -= projection.mean(1, keepdim=True)
        logit_grads = torch.autograd.grad(logits, outputs, projection, retain_graph=True)
        labeled, loss = Batch(batch, targets, targets), task.build_loss(0)
        losses = task.apply_loss(loss, model.apply_calibration(logits), labeled, None)
        loss_grads = torch.autograd.grad(losses.mean(), outputs)
        fraction = len(batch) / len(images)
        for index, channels in enumerate(statistics.values()):
            output = outputs[index].detach()
            values, gradients = sample_rows(output, logit_grads[index])
            means[index] += fraction * values.mean(0)
            channels.covariance.addmm_(values.T, values, alpha=fraction / len(values))
            channels.sensitivity.addmm_(gradients.T, gradients, alpha=fraction / len(values))
            loss_changes = (output * loss_grads[index]).reshape(*output.shape[:2], -1).sum(2)
            channels.taylor += fraction * loss_changes.abs().sum(0)
    for channels, mean in zip(statistics.values(), means, strict=True):
        # Diagonal regularization keeps both matrices invertible.
        channels.covariance.diagonal().mul_(1.001)
        channels.covariance.addr_(mean, mean, alpha=-1)
        for matrix in (channels.covariance, channels.sensitivity):
            matrix.diagonal().mul_(1.01).add_(1e-6 * matrix.diagonal().mean() + 1e-12)
    return list(statistics.values())


def sample_rows(*feature_maps: Tensor) -> list[Tensor]:
    """Sample the same positions from each tensor, as a (positions, channels) matrix."""
    rows = [values.movedim(1, -1).flatten(0, -2) for values in feature_maps]
    indices = torch.randperm(len(rows[0]))[:MAX_ROWS]
    return [values[indices] for values in rows]
