"""Channel pruning, with a least-squares refit of each layer to the original's activations."""

import logging
import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from vgg_lab.compression.channels import measure_channels, sample_rows
from vgg_lab.compression.ranking import Ranking, reconstruction, sort_channels
from vgg_lab.compression.widths import choose_widths, compute_error_curve, replace_widths
from vgg_lab.data.transforms.resize import resize_batch
from vgg_lab.models.base import describe_head, restore_head
from vgg_lab.models.folding import optimize_for_inference
from vgg_lab.models.vgg import VGG
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.sizes import (
    Size,
    count_pixels,
    format_size,
    get_short_side,
    normalize_size,
    scale_size,
)

log = logging.getLogger(__name__)

MAX_BATCH_PIXELS = 2**21  # A 64-channel feature map of this many pixels takes 0.5 GB.
MIN_SIZE = 64


def list_input_sizes(model: VGG, speedup: float) -> list[Size]:
    """Return a smaller input size that gives about `sqrt(speedup)`, and the model's own."""
    side, stride = model.preprocessing.short_side, max(8, model.backbone_end.total_stride)
    reduced_side = max(round(side / speedup**0.25 / stride) * stride, stride, MIN_SIZE)
    return [
        scale_size(model.preprocessing.size, n) for n in sorted({min(reduced_side, side), side})
    ]


def prune_model(
    model: VGG,
    images: Tensor,
    labels: Tensor,
    speedup: float,
    sizes: list[Size],
    ranking: Ranking = reconstruction,
) -> VGG:
    """Return a new model with at most 1/`speedup` of the multiply-adds, before fine-tuning.

    Args:
        model: The original model, on the CPU and in evaluation mode.
        images: Training images at its input size. The last third is held out to select the size.
        labels: Their class indices or targets.
        speedup: The ratio of the multiply-adds.
        sizes: The input sizes to try.
        ranking: The function that scores each channel of a layer.
    """
    val_count = max(1, len(images) // 3)
    fit_images, val_images = images[:-val_count], images[-val_count:]
    count = max(2, MAX_BATCH_PIXELS // count_pixels(model.preprocessing.size))
    layers = measure_channels(model, fit_images[:count], labels[:-val_count][:count])
    orders = {channels.name: sort_channels(ranking, channels) for channels in layers}
    error_curves = [compute_error_curve(channels, orders[channels.name]) for channels in layers]
    original, candidates = optimize_for_inference(model), []
    for size in sizes:
        if widths := choose_widths(model, error_curves, size, speedup):
            kept_channels = {name: orders[name][:n] for name, n in zip(orders, widths, strict=True)}
            batch = resize_batch(fit_images[: max(2, MAX_BATCH_PIXELS // count_pixels(size))], size)
            candidates.append(_fit_pruned_model(original, kept_channels, batch))
    if not candidates:
        raise UserError(f"speedup={speedup:g} is unreachable, even with one channel per layer.")
    if len(candidates) == 1:
        return candidates[0]
    expected = _compute_logits(original, val_images)

    def measure_error(candidate: VGG) -> float:
        errors = _compute_logits(candidate, val_images) - expected
        if model.output_scale is not None:
            errors = errors / model.output_scale
        error = float(
            (errors.var(1) if model.task_name == "multiclass" else errors.square()).mean()
        )
        log.info(
            "Input size %s: squared logit error %.3g",
            format_size(candidate.preprocessing.size),
            error,
        )
        return error

    return min(candidates, key=measure_error)


@torch.no_grad()
def _compute_logits(model: VGG, images: Tensor) -> Tensor:
    return torch.cat(
        [model(resize_batch(batch, model.preprocessing.size)) for batch in images.split(8)]
    )


@torch.no_grad()
def _fit_pruned_model(original: VGG, kept_channels: dict[str, Tensor], images: Tensor) -> VGG:
    """Build the pruned model layer by layer, compensating for each layer's pruned inputs."""
    size, widths = (
        normalize_size(images.shape[2:]),
        [len(indices) for indices in kept_channels.values()],
    )
    resize = round(
        original.preprocessing.resize * get_short_side(size) / original.preprocessing.short_side
    )
    preprocessing = replace(original.preprocessing, size=size, resize=resize)
    model = VGG(replace_widths(original.architecture, widths), preprocessing, original.class_names)
    restore_head(model.eval(), describe_head(original))
    old = new = original.normalize(images)
    channel_indices = torch.arange(3)  # for each channel of `new`, its index in `old`
    skip_state = old, new, channel_indices
    for name, layer in model.plan.items():
        new_layer = model.layers[name]
        if isinstance(new_layer, nn.BatchNorm2d):
            new = _init_as_identity(new_layer, new)(new)
            continue
        old_layer = original.layers[name]
        if layer.kind in ("conv", "linear"):
            weight, bias = old_layer.state_dict().values()
            if layer.kind == "linear" and old.ndim == 4:  # The flattened map may be smaller.
                weight = weight.view(len(weight), *original.backbone_end.shape)
                weight = functional.adaptive_avg_pool2d(weight, old.shape[2:])
                weight = weight * (
                    math.prod(original.backbone_end.spatial_size) / old[0, 0].numel()
                )
            mixing = _fit_reconstruction(new, old, channel_indices)
            channel_indices = kept_channels.get(name, torch.arange(len(weight)))
            merged = (weight[channel_indices].movedim(1, -1) @ mixing.T).movedim(-1, 1)
            merged = merged.flatten(1) if layer.kind == "linear" else merged
            new_layer.load_state_dict({"weight": merged, "bias": bias[channel_indices]})
            if layer.kind == "conv":
                old, new = old_layer(old), new_layer(new)
            else:
                old = functional.linear(old.flatten(1), weight.flatten(1), bias)
                new = new_layer(new.flatten(1))
        elif layer.kind == "whiten":
            new_layer.load_state_dict(old_layer.state_dict())
            old, new, channel_indices = old_layer(old), new_layer(new), torch.arange(layer.channels)
        elif layer.kind == "concat":
            channel_indices = torch.cat([channel_indices, skip_state[2] + old.shape[1]])
            old, new = old_layer(old, skip_state[0]), new_layer(new, skip_state[1])
        elif layer.kind != "flatten":
            old, new = old_layer(old), new_layer(new)
        if name == model.backbone_end.skip:
            skip_state = old, new, channel_indices
    return model


def _fit_reconstruction(new: Tensor, old: Tensor, channel_indices: Tensor) -> Tensor:
    """Fit the matrix that maps the `new` channels to all `old` ones, by ridge regression.

    The regularization is toward the matrix that copies each channel to its `channel_indices`.
    """
    inputs, targets = sample_rows(new, old)
    selection = functional.one_hot(channel_indices, old.shape[1]).float()
    gram = (inputs.T @ inputs).double()
    gram.diagonal().add_((1e-3 + 0.1 * len(gram) / len(inputs)) * gram.diagonal().mean() + 1e-12)
    residual = inputs.T @ (targets - inputs @ selection)
    return selection + torch.linalg.solve(gram, residual.double()).float()


def _init_as_identity(norm: nn.BatchNorm2d, inputs: Tensor) -> nn.BatchNorm2d:
    """Initialize `norm` as the identity for the statistics of `inputs`, in both modes."""
    variance, mean = torch.var_mean(sample_rows(inputs)[0], 0, correction=0)
    state = {"running_mean": mean, "running_var": variance, "bias": mean}
    norm.load_state_dict(norm.state_dict() | state | {"weight": (variance + norm.eps).sqrt()})
    return norm
