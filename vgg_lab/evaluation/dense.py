"""Running a model over uncropped images of any length, in bounded memory."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from vgg_lab.models.vgg import VGG

MAX_BATCH_PIXELS = 16 * 224 * 224


def compute_feature_maps(model: VGG, images: Tensor, stop: str | None = None) -> Tensor:
    """A backbone layer's output. A panorama goes in overlapping strips, with the same result."""
    layer = model.plan[stop] if stop else model.backbone_end
    axis = 2 if images.shape[2] > images.shape[3] else 3
    length, stride = images.shape[axis], layer.total_stride
    margin = math.ceil(layer.receptive_field / stride) * stride
    strip_length = max(MAX_BATCH_PIXELS // images.shape[5 - axis] // stride * stride, margin)
    # A user's block may look at the whole map, as squeeze-and-excitation does.
    if length <= strip_length + 2 * margin or model.architecture.blocks:
        return model.run(images, stop=layer.name)
    strips = []
    for start in range(0, length, strip_length):
        first, last = max(start - margin, 0), min(start + strip_length + margin, length)
        feature_maps = model.run(images.narrow(axis, first, last - first), stop=layer.name)
        skip = (start - first) // stride
        strips.append(
            feature_maps.narrow(
                axis, skip, min(strip_length // stride, feature_maps.shape[axis] - skip)
            )
        )
    return torch.cat(strips, dim=axis)


def compute_score_map(model: VGG, images: Tensor, stop: str | None = None) -> Tensor:
    """Return a fully connected layer's output at every position: (N, units, rows, columns)."""
    feature_maps = compute_feature_maps(model, images)
    if model.architecture.pool != "flatten":
        return model.run_dense_head(feature_maps, stop)
    axis = 2 if feature_maps.shape[2] > feature_maps.shape[3] else 3
    return torch.cat(
        [
            model.run_dense_head(window, stop)
            for window in _split_into_windows(model, feature_maps, axis)
        ],
        dim=axis,
    )


def _split_into_windows(model: VGG, feature_maps: Tensor, axis: int) -> Iterator[Tensor]:
    """Overlapping stretches of the maps, whose unfolded windows take about 128 MB."""
    length, breadth = model.backbone_end.shape[axis - 1], model.backbone_end.shape[4 - axis]
    window_count = max(feature_maps.shape[5 - axis] - breadth + 1, 1)
    step = max(1, 2**25 // (len(feature_maps) * window_count * model.plan["flatten"].channels))
    for start in range(0, max(feature_maps.shape[axis] - length + 1, 1), step):
        yield feature_maps.narrow(
            axis, start, min(step + length - 1, feature_maps.shape[axis] - start)
        )
