"""Sampling the crop window and the flip of each training image."""

from collections.abc import Sequence

import numpy as np

from vgg_lab.config.data import AugmentConfig
from vgg_lab.utils.sizes import (
    Size,
    get_shape,
)

# The columns of `randomness.generate_uniform_samples`.
SCALE, ASPECT, LEFT, TOP, FLIP, MIX_MODE, MIX_FRACTION = range(7)
COLOR, CUTOUT, MIX_CENTER, TRIVIAL = slice(7, 10), slice(10, 12), slice(12, 14), slice(14, 16)
MAX_MARGIN = 0.3  # with `area=auto`, a window's size exceeds the image's by up to this fraction


class Augmentation(AugmentConfig):
    """Maps an image's uniform samples to its crop window and its flip."""

    @property
    def has_mixing(self) -> bool:
        return bool(self.mixup or self.cutmix)

    @property
    def max_shift(self) -> int:
        """The largest shift, in pixels."""
        return 2 if self.shift == "auto" else self.shift

    def resolve_shift(self, epoch: int) -> "Augmentation":
        """Return the augmentation for `epoch`. Small shifts train faster, until overfitting."""
        is_increased = self.shift == "auto" and epoch >= 10
        return self.model_copy(update={"shift": 4}) if is_increased else self

    def sample_flips(self, uniforms: np.ndarray, indices: np.ndarray, epoch: int) -> np.ndarray:
        if self.flip == "alternate":
            return (indices + epoch) % 2 == 1
        return (uniforms[:, FLIP] < 0.5) & bool(self.flip)

    def sample_windows(
        self, uniforms: np.ndarray, width: int, height: int, crop_size: Size, resize: int
    ) -> np.ndarray:
        """Return (left, top, width, height) in image pixels for each row of `uniforms`.

        With neither `scale` nor `area`, the window is the one that evaluation uses.
        """
        size = np.array(get_shape(crop_size)[::-1])  # width and height
        if self.area == "auto":
            return self._compute_enclosing_windows(uniforms, width, height, size)
        if self.area is not None:
            return self._compute_area_windows(uniforms, width, height, size)
        scale = self.scale or resize
        low, high = scale if isinstance(scale, Sequence) else (scale, scale)
        scaled_size = np.floor(low + uniforms[:, SCALE] * (high - low + 1))[:, None]
        step = (
            min([width, height] / (size / size.min())) / scaled_size
        )  # a pixel of the scaled image
        free_space = np.floor(np.array([width, height]) / step + 1e-6) - size
        positions, shift = uniforms[:, LEFT : TOP + 1], self.max_shift
        if self.scale is None:
            start = np.round(free_space / 2) + np.floor(positions * (2 * shift + 1)) - shift
        else:
            position_count = np.abs(free_space) + 2 * shift + 1
            start = np.minimum(free_space, 0) + np.floor(positions * position_count) - shift
        return np.concatenate([start, np.broadcast_to(size, start.shape)], axis=1) * step

    def _compute_enclosing_windows(
        self, uniforms: np.ndarray, width: int, height: int, size: np.ndarray
    ) -> np.ndarray:
        """Return windows of random scale and position that contain the image if `shift` is 0."""
        image_size = np.array([width, height])
        # A quarter of the samples for each axis give no margin, as in evaluation.
        fractions = (4 * uniforms[:, SCALE : ASPECT + 1] - 1).clip(min=0) / 3 * MAX_MARGIN
        margins = fractions * image_size
        sizes = image_size + margins
        shift = self.max_shift * sizes / size
        start = shift - uniforms[:, LEFT : TOP + 1] * (margins + 2 * shift)
        return np.concatenate([start, sizes], axis=1)

    def _compute_area_windows(
        self, uniforms: np.ndarray, width: int, height: int, size: np.ndarray
    ) -> np.ndarray:
        assert self.area is not None and not isinstance(self.area, str)
        area = self.area[0] + uniforms[:, SCALE] * (self.area[1] - self.area[0])
        aspect = (4 / 3) ** (uniforms[:, ASPECT] - 0.5) * np.sqrt(size[0] / size[1])
        sizes = np.sqrt(area * width * height)[:, None] * np.stack([aspect, 1 / aspect], axis=1)
        image_size = np.array([width, height])
        sizes = np.where(area[:, None] > 1, sizes, np.minimum(sizes, image_size))  # > 1 zooms out
        free_space, margin = image_size - sizes, self.max_shift * sizes / size
        margin = np.where(free_space < 0, -margin, margin)
        start = uniforms[:, LEFT : TOP + 1] * (free_space + 2 * margin) - margin
        return np.concatenate([start, sizes], axis=1)
