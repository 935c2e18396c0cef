"""The resize rules that training, evaluation, prediction and export share."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vgg_lab.models.preprocessing import Preprocessing
from vgg_lab.utils.hardware import get_memory_format
from vgg_lab.utils.sizes import (
    Size,
    get_shape,
    get_short_side,
    scale_size,
)


@dataclass(frozen=True)
class ResizePolicy:
    """How an image of any shape is fitted to the input. `Preprocessing` explains the modes."""

    mode: str = "crop"
    interpolation: str = "bilinear"
    pad_color: tuple[int, ...] = (0, 0, 0)

    @classmethod
    def from_preprocessing(cls, preprocessing: Preprocessing) -> Self:
        mode, mean = preprocessing.resize_mode, preprocessing.mean
        pad_color = tuple(round(255 * value) for value in mean) if mode == "pad" else (0, 0, 0)
        return cls(mode, preprocessing.interpolation, pad_color)

    def compute_scaled_size(self, image_size: tuple[int, int], frame: Size) -> tuple[int, int]:
        """Return the width and height in `frame`, before padding, rounded as in torchvision."""
        (width, height), (frame_height, frame_width) = image_size, get_shape(frame)
        if self.mode == "stretch":
            return frame_width, frame_height
        if self.mode == "pad":
            ratio = max(width / frame_width, height / frame_height)
            return max(1, round(width / ratio)), max(1, round(height / ratio))
        if width * frame_height <= height * frame_width:
            return frame_width, int(frame_width * height / width)
        return int(frame_height * width / height), frame_height

    def resize_uncropped(self, image: Image.Image, frame: Size) -> Tensor:
        """Return the uncropped image. It has the size `frame` unless `mode` is "crop"."""
        if self.mode == "crop":
            size = self.compute_scaled_size(image.size, frame)
            return to_uint8(image.resize(size, self._resampling))
        return self.resize_center(image, frame, get_short_side(frame))

    def resize_center(self, image: Image.Image, size: Size, scale: int) -> Tensor:
        """Return the centre crop in a frame of short side `scale`. Only that is resampled."""
        crop_height, crop_width = get_shape(size)
        scaled_width, scaled_height = self.compute_scaled_size(image.size, scale_size(size, scale))
        width, height = min(scaled_width, crop_width), min(scaled_height, crop_height)
        left, top = round((scaled_width - width) / 2), round((scaled_height - height) / 2)
        box = (
            left * image.width / scaled_width,
            top * image.height / scaled_height,
            (left + width) * image.width / scaled_width,
            (top + height) * image.height / scaled_height,
        )
        content = image.resize((width, height), self._resampling, box)
        if content.size == (crop_width, crop_height):
            return to_uint8(content)
        canvas = Image.new("RGB", (crop_width, crop_height), self.pad_color)
        canvas.paste(content, ((crop_width - width) // 2, (crop_height - height) // 2))
        return to_uint8(canvas)

    @property
    def _resampling(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]


DEFAULT_POLICY = ResizePolicy()


def build_eval_transform(
    size: Size, scale: int, policy: ResizePolicy, has_boxes: bool
) -> Callable[[Image.Image], Tensor]:
    """Return the single-crop evaluation transform. With boxes, it keeps the entire image."""
    if has_boxes:
        policy, scale = replace(policy, mode="stretch"), get_short_side(size)
    return functools.partial(policy.resize_center, size=size, scale=scale)


def to_uint8(image: Image.Image) -> Tensor:
    """Convert an image to uint8 (H, W, 3)."""
    return torch.from_numpy(np.array(image))


def to_float_batch(pixels: Tensor) -> Tensor:
    """Convert uint8 (N, H, W, 3) to a model input: NCHW in [0, 1], in the best memory format."""
    return pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=get_memory_format()).div_(255)


def to_image(image: Tensor) -> Image.Image:
    """Convert one model input, (3, H, W), to a PIL image."""
    pixels = image.detach().float().clamp(0, 1).mul(255).round().byte()
    return Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy())


def resize_batch(images: Tensor, size: Size) -> Tensor:
    """Resize a batch of float images to `size`."""
    if images.shape[2:] == (shape := get_shape(size)):
        return images
    return torch.nn.functional.interpolate(images, shape, mode="bilinear", antialias=True)
