"""Image pyramids, for coarse-to-fine optimization."""

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from vgg_lab.data.transforms.resize import to_float_batch, to_uint8
from vgg_lab.visualization.image_grid import resize_to_fit


def resize_to_batch(image: Image.Image, max_size: float, device: torch.device) -> Tensor:
    """Resize `image` with `resize_to_fit`, to a float batch of shape (1, 3, H, W)."""
    return to_float_batch(to_uint8(resize_to_fit(image, max_size))[None].to(device))


def add_upsampled_residual(result: Tensor, coarse: Tensor, fine: Tensor) -> Tensor:
    """Add `result - coarse` to the next pyramid level, `fine`, which preserves its detail."""
    return fine + functional.interpolate(result - coarse, fine.shape[2:], mode="bicubic")
