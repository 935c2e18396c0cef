"""TrivialAugment (Müller and Hutter, 2021), with the ranges of torchvision's `TrivialAugmentWide`.

torchvision gives a whole batch one operation. Here each image has its own, and the images that
sampled the same one are processed together, on their device.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.v2 import functional as transforms

from vgg_lab.data.batch import copy_to_device

# Each takes images in [0, 1], and a level from -1 to 1 for each of them.
Operation = Callable[[Tensor, Tensor], Tensor]
LEVELS = 31
MAX_BATCHED_PIXEL_COUNT = 96**2  # Larger images are faster one at a time, in the CPU's cache.


def apply_trivial_augment(images: Tensor, uniforms: np.ndarray) -> None:
    """Augment each image in place. Its two `uniforms` select the operation and the level."""
    choices = (uniforms[:, 0] * len(OPERATIONS)).astype(int)
    signed = 2 * uniforms[:, 1] - 1
    levels = np.sign(signed) * np.floor(np.abs(signed) * LEVELS) / (LEVELS - 1)
    if images.is_cpu and images[0, 0].numel() > MAX_BATCHED_PIXEL_COUNT:
        operations, strengths = list(OPERATIONS.values()), torch.from_numpy(levels).float()
        for image, index, level in zip(images[:, None], choices, strengths, strict=True):
            if operation := operations[index]:
                _copy_channels(image, operation(image, level.view(1, 1, 1, 1)))
        return
    order, counts = np.argsort(choices), np.bincount(choices, minlength=len(OPERATIONS)).tolist()
    row_groups = copy_to_device(order, images.device).split(counts)
    level_groups = copy_to_device(levels[order].astype(np.float32), images.device).split(counts)
    for operation, rows, level in zip(OPERATIONS.values(), row_groups, level_groups, strict=True):
        if operation and len(rows):
            images[rows] = operation(images[rows].contiguous(), level[:, None, None, None])


def _copy_channels(target: Tensor, source: Tensor) -> None:
    """Copy by channel, as between memory formats `copy_` would loop over 3 values at a time."""
    if target.stride()[1:] == source.stride()[1:]:
        target.copy_(source)
    else:
        torch._foreach_copy_(target.unbind(1), source.unbind(1))


def _to_planar(images: Tensor) -> Tensor:
    return images if images.is_contiguous() else torch.stack(images.unbind(1), 1)


def _make_warp(source: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]) -> Operation:
    """Return a warp. `source` maps pixel offsets from the centre to input ones; padding is 0."""

    def apply_warp(images: Tensor, level: Tensor) -> Tensor:
        height, width = images.shape[2:]
        ys, xs = (torch.arange(n, device=images.device) - (n - 1) / 2 for n in (height, width))
        x, y = source(xs, ys[:, None], level[:, 0])
        x, y = x * (2 / width), y * (2 / height)
        # This is faster than stacking on the last axis.
        grid = torch.stack(torch.broadcast_tensors(x, y), 1).permute(0, 2, 3, 1)
        return functional.grid_sample(images, grid, mode="nearest", align_corners=False)

    return apply_warp


def _shear(along: Tensor, across: Tensor, level: Tensor) -> Tensor:
    return along + 0.99 * level * (across + across.numel() / 2)  # about the image's corner


def _rotate(x: Tensor, y: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
    angle = torch.deg2rad(135 * level)
    cosine, sine = angle.cos(), angle.sin()
    return x * cosine - y * sine, x * sine + y * cosine


def _make_blend(degenerate: Callable[[Tensor], Tensor]) -> Operation:
    """Return an operation that interpolates towards `degenerate(images)`, or away from it."""
    return lambda images, level: torch.lerp(images, degenerate(images), -0.99 * level).clamp_(0, 1)


def _apply_smoothing(images: Tensor) -> Tensor:
    """Apply Pillow's SMOOTH, which skips the border. Sums of slices are faster than pooling."""
    rows = images[..., :-2] + images[..., 1:-1] + images[..., 2:]
    means = (rows[..., :-2, :] + rows[..., 1:-1, :] + rows[..., 2:, :]).div_(9)
    smooth = images.clone()
    smooth[..., 1:-1, 1:-1].lerp_(means, 9 / 13)
    return smooth


def _quantize_levels(images: Tensor, level: Tensor) -> Tensor:
    step = (6 * level.abs()).round().exp2()
    return (images * 255).round_().div_(step).floor_().mul_(step / 255)


OPERATIONS: dict[str, Operation | None] = {
    "Identity": None,
    "ShearX": _make_warp(lambda x, y, level: (_shear(x, y, level), y)),
    "ShearY": _make_warp(lambda x, y, level: (x, _shear(y, x, level))),
    "TranslateX": _make_warp(lambda x, y, level: (x - (32 * level).trunc(), y)),
    "TranslateY": _make_warp(lambda x, y, level: (x, y - (32 * level).trunc())),
    "Rotate": _make_warp(_rotate),
    "Brightness": _make_blend(torch.zeros_like),
    "Color": _make_blend(transforms.rgb_to_grayscale),
    "Contrast": _make_blend(lambda x: transforms.rgb_to_grayscale(x).mean((1, 2, 3), keepdim=True)),
    "Sharpness": _make_blend(_apply_smoothing),
    "Posterize": _quantize_levels,
    "Solarize": lambda images, level: images.where(images < 1 - level.abs(), 1 - images),
    "AutoContrast": lambda images, _: transforms.autocontrast(_to_planar(images)),
    "Equalize": lambda images, _: transforms.equalize(_to_planar(images)),
}
