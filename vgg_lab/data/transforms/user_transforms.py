"""Applying user transforms to training crops."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from vgg_lab.data.datasets.user_dataset import as_pixels
from vgg_lab.data.randomness import seed_globally, use_seed
from vgg_lab.utils.errors import UserError


def apply_transforms(
    transforms: Sequence[Callable[[Any], Any]],
    crops: Tensor,
    seed: int,
    epoch: int,
    indices: np.ndarray,
) -> Tensor:
    """Transform each crop, with the global generators seeded for its image.

    Args:
        transforms: Applied in order. The first receives uint8 (3, H, W).
        crops: uint8 (N, H, W, 3), or floats (N, 3, H, W).
        seed: The run's seed.
        epoch: The epoch.
        indices: Each crop's image index.

    Returns:
        uint8 (N, H, W, 3).
    """
    if crops.is_floating_point():
        crops = crops.mul(255).round().byte().permute(0, 2, 3, 1).contiguous()
    images = crops.permute(0, 3, 1, 2).contiguous()
    with use_seed(seed, epoch, 0):  # Restoring the generators costs more than most transforms.
        for crop, image, index in zip(crops, images, indices, strict=True):
            seed_globally(seed, epoch, index)
            for transform in transforms:
                image = transform(image)
            if (pixels := as_pixels(image, "data.transforms")).shape != crop.shape:
                raise UserError(
                    f"data.transforms turned a crop of {len(crop)}x{crop.shape[1]} pixels into one "
                    f"of {len(pixels)}x{pixels.shape[1]}. They must keep its size, data.image_size."
                )
            crop.copy_(pixels)
    return crops
