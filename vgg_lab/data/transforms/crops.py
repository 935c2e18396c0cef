"""Reading a batch of crops, from files or from pixels on the device."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from vgg_lab.data import randomness
from vgg_lab.data.batch import Batch, BatchIndices, copy_to_device
from vgg_lab.data.datasets.user_dataset import DatasetImages
from vgg_lab.data.images import ArrayImages, EncodedImages
from vgg_lab.data.io.image_cache import ImageCache
from vgg_lab.data.split import Split
from vgg_lab.data.transforms import resize as resizing
from vgg_lab.data.transforms.augmentation import Augmentation
from vgg_lab.data.transforms.resize import DEFAULT_POLICY, ResizePolicy, to_float_batch, to_uint8
from vgg_lab.data.transforms.user_transforms import apply_transforms
from vgg_lab.utils.hardware import get_memory_format
from vgg_lab.utils.sizes import (
    Size,
    count_pixels,
    get_shape,
    get_short_side,
)

Box = tuple[int, int, int, int]  # left, top, width and height in pixels
MAX_RESIDENT_BYTES = 1 << 30
MAX_CACHE_BYTES = 1 << 37  # A larger dataset, such as ImageNet, is decoded in each epoch.
MAX_OVERSAMPLING = 1.25  # An image is downscaled for the cache if it is oversized by this factor
MIN_DOWNSCALED_PIXELS = 256**2  # and has more pixels than this.


@dataclass
class CropReader:
    """Decodes and crops one image at a time, into uint8 (N, height, width, 3)."""

    split: Split
    size: Size
    resize: int
    augment: Augmentation
    seed: int
    transforms: Sequence[Callable[[Any], Any]] = ()
    cache: ImageCache | None = None
    policy: ResizePolicy = DEFAULT_POLICY

    @property
    def shape(self) -> tuple[int, int]:
        """The crop's height and width."""
        return get_shape(self.size)

    def copy_with_cache(self, is_eval: bool) -> "CropReader":
        """Return a copy that decodes each image once, for evaluation or for augmented crops.

        Only the config determines this. A cache miss does not change an image's crops, so a
        resumed run sees the same pixels.
        """
        count, pixels = len(self.split), count_pixels(self.size)
        if not is_eval:  # enough for an aspect ratio of 2
            scale = self._compute_max_detail(8192, 4096) * MAX_OVERSAMPLING
            pixels = max(math.ceil(8192 * 4096 * scale**2), MIN_DOWNSCALED_PIXELS)
        fits = 0 < 3 * pixels * count <= MAX_CACHE_BYTES
        if fits and isinstance(self.split.images, EncodedImages):
            return replace(self, cache=ImageCache(count, 3 * pixels))
        return self

    def __getitem__(self, request: BatchIndices) -> Batch:
        indices = torch.from_numpy(request.indices)
        labels = torch.from_numpy(self.split.get_targets()[request.indices])
        flips = np.zeros(len(indices), dtype=bool)
        if request.epoch is None:
            images = self.read_eval_crops(request.indices)
            windows = np.tile([0.0, 0, 1, 1], (len(indices), 1))
        else:
            epoch, keys = self._get_rng_keys(request)
            uniforms, reader = self.generate_uniforms(request), self._copy_for_epoch(epoch)
            flips = self.augment.sample_flips(uniforms, keys, epoch)
            images, windows = reader.read_augmented_crops(request.indices, uniforms, flips)
            if self.transforms:
                images = apply_transforms(self.transforms, images, self.seed, epoch, keys)
        batch = Batch(images, labels, indices, request.loss_weight)
        if (boxes := self.split.boxes) is not None:
            largest = boxes.corners[np.searchsorted(boxes.image, request.indices)]
            batch.boxes = transform_boxes(largest, windows, flips)
        return batch

    def _copy_for_epoch(self, epoch: int) -> "CropReader":
        """Return a copy for `epoch`. A user Dataset may augment too, so it gets a new seed."""
        crops = copy.copy(self)
        crops.augment = self.augment.resolve_shift(epoch)
        if isinstance(images := self.split.images, DatasetImages):
            # The seed differs from that of `apply_transforms`, or both would draw the same numbers.
            images = replace(images, seed=self.seed + 2**32, epoch=epoch)
            crops.split = replace(self.split, images=images)
        return crops

    def generate_uniforms(self, request: BatchIndices) -> np.ndarray:
        return randomness.generate_uniform_samples(self.seed, *self._get_rng_keys(request))

    def _get_rng_keys(self, request: BatchIndices) -> tuple[int, np.ndarray]:
        """Return the epoch and the per-image keys that determine the random numbers."""
        epoch, keys = request.epoch or 0, request.indices
        if self.augment.views:
            return epoch % self.augment.views, keys
        # The odd offset gives a repeat the opposite alternate flip.
        return epoch, keys if request.is_repeat is None else keys + request.is_repeat * (2**32 + 1)

    def read_eval_crops(self, indices: np.ndarray) -> Tensor:
        has_boxes = self.split.boxes is not None
        transform = resizing.build_eval_transform(self.size, self.resize, self.policy, has_boxes)

        def decode(index: int) -> Tensor:
            return transform(self.split.images.read(index))

        crops = [self.cache.get(i, decode) if self.cache else decode(i) for i in indices]
        return torch.stack(crops)

    def read_augmented_crops(
        self, indices: np.ndarray, uniforms: np.ndarray, flips: np.ndarray
    ) -> tuple[Tensor, np.ndarray]:
        """Return the crops, and their windows as fractions of each image."""
        crops = torch.empty(len(indices), *self.shape, 3, dtype=torch.uint8)
        windows = np.empty((len(indices), 4))
        for row, index in enumerate(indices):
            crops[row], windows[row] = self.read_crop(index, uniforms[row : row + 1], flips[row])
        return crops, windows

    @property
    def _fits_frame(self) -> bool:
        """Whether windows are chosen in the stretched or padded frame instead of the image."""
        return self.policy.mode != "crop" and self.split.boxes is None

    def _sample_window(self, uniforms: np.ndarray, width: int, height: int) -> np.ndarray:
        size = self.size
        if self.split.boxes is not None and self.augment.scale is None:
            # Localization is evaluated on the entire image, so its crops keep the aspect ratio.
            return self._sample_frame_windows(uniforms, get_short_side(size))[0]
        if self._fits_frame:
            window = self._sample_frame_windows(uniforms, self.resize)[0]
            if self.policy.mode == "pad":  # from fractions of the padded frame to the image's
                aspect, image_size = np.divide(self.shape[::-1], min(self.shape)), [width, height]
                ratios = max(image_size / aspect) * aspect / image_size
                window = np.concatenate([(window[:2] - 0.5) * ratios + 0.5, window[2:] * ratios])
            return window
        window = self.augment.sample_windows(uniforms, width, height, size, self.resize)[0]
        return window / (width, height, width, height)

    def _sample_frame_windows(self, uniforms: np.ndarray, resize: int) -> np.ndarray:
        """Return windows in an image of the crop's size, as fractions of it."""
        height, width = self.shape
        windows = self.augment.sample_windows(uniforms, width, height, self.size, resize)
        return windows / (width, height, width, height)

    def _compute_detail(self, window: np.ndarray, width: int, height: int) -> float:
        """Return the fraction of an image's resolution that a crop of `window` needs."""
        return max(self.shape[1] / (window[2] * width), self.shape[0] / (window[3] * height))

    def _compute_max_detail(self, width: int, height: int) -> float:
        """Return the detail of the smallest window, which has the lowest or highest uniforms."""
        extremes = np.full((2, 1, randomness.UNIFORM_COUNT), [[[0]], [[1 - 1e-9]]])
        windows = (self._sample_window(row, width, height) for row in extremes)
        return max(self._compute_detail(window, width, height) for window in windows)

    def _read_downscaled(self, index: int) -> Tensor:
        """Return an image at about the largest size that any of its crops needs."""
        image = self.split.images.read(index, self._compute_max_detail)
        fraction, pixels = self._compute_max_detail(*image.size), to_uint8(image)
        if fraction * MAX_OVERSAMPLING >= 1 or image.width * image.height <= MIN_DOWNSCALED_PIXELS:
            return pixels
        size = max(1, round(image.height * fraction)), max(1, round(image.width * fraction))
        return _resize_pixels(pixels, size, "bicubic")  # less blur, as a second resize follows

    def read_crop(self, index: int, uniforms: np.ndarray, flip: bool) -> tuple[Tensor, np.ndarray]:
        """Return one augmented crop, and its window as fractions of the image."""
        window = None

        def compute_detail(width: int, height: int) -> tuple[float, float]:
            nonlocal window  # chosen from the header, so that no more is decoded than it needs
            window = self._sample_window(uniforms, width, height)
            return self._compute_detail(window, width, height), window[1] + window[3]

        if self.cache:
            image = Image.fromarray(self.cache.get(index, self._read_downscaled).numpy())
        else:
            image = self.split.images.read(index, compute_detail)
        if window is None:
            window = self._sample_window(uniforms, *image.size)
        if self._fits_frame:
            return self._resize_window(image, window, flip), window
        left, top, width, height = self._round_window(window, *image.size)
        region = image.crop((left, top, left + width, top + height))
        if flip:
            region = region.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        crop = _resize_pixels(to_uint8(region), self.shape, self.policy.interpolation)
        return crop, np.array([left, top, width, height]) / (image.size * 2)

    def find_inner_box(self, uniforms: np.ndarray, width: int, height: int) -> Box | None:
        """Return the pixels that `read_crop` resamples, or None if its crop has a margin."""
        window = self._sample_window(uniforms, width, height)
        if self._fits_frame:
            (left, right), x_margins = _clamp_window(window[0], window[2], width, self.shape[1])
            (top, bottom), y_margins = _clamp_window(window[1], window[3], height, self.shape[0])
            return None if any(x_margins + y_margins) else (left, top, right - left, bottom - top)
        left, top, box_width, box_height = box = self._round_window(window, width, height)
        return box if 0 <= left <= width - box_width and 0 <= top <= height - box_height else None

    def _round_window(self, window: np.ndarray, image_width: int, image_height: int) -> Box:
        scale = (image_width, image_height) * 2
        left, top, width, height = (window * scale).round().astype(int).tolist()
        width, height = max(width, 1), max(height, 1)
        if not self.augment.shift:  # rounding must not push an inside window over the edge
            left = min(left, image_width - width) if width <= image_width else left
            top = min(top, image_height - height) if height <= image_height else top
        return left, top, width, height

    def _resize_window(self, image: Image.Image, window: np.ndarray, flip: bool) -> Tensor:
        """Resample only the image's part of `window`, which for a strip is mostly padding."""
        width, height = image.size
        (left, right), x_margins = _clamp_window(window[0], window[2], width, self.shape[1])
        (top, bottom), y_margins = _clamp_window(window[1], window[3], height, self.shape[0])
        is_uncropped = (right - left, bottom - top) == image.size
        region = image if is_uncropped else image.crop((left, top, right, bottom))
        if flip:
            region, x_margins = region.transpose(Image.Transpose.FLIP_LEFT_RIGHT), x_margins[::-1]
        crop_height, crop_width = self.shape
        shape = crop_height - sum(y_margins), crop_width - sum(x_margins)
        pixels = _resize_pixels(to_uint8(region), shape, self.policy.interpolation)
        if shape == self.shape:
            return pixels
        crop = np.empty((*self.shape, 3), np.uint8)
        y_start, y_stop = y_margins[0], crop_height - y_margins[1]
        x_start, x_stop = x_margins[0], crop_width - x_margins[1]
        if self.policy.mode == "pad":
            crop[:] = np.tile(np.array(self.policy.pad_color, np.uint8), (crop_width, 1))
        rows = crop[y_start:y_stop]
        rows[:, x_start:x_stop] = pixels.numpy()
        # A constant colour would add edges that evaluation images lack. np.pad is slower.
        if self.policy.mode == "stretch":
            rows[:, :x_start] = rows[:, x_start, None].repeat(x_start, axis=1)
            rows[:, x_stop:] = rows[:, x_stop - 1, None].repeat(x_margins[1], axis=1)
            crop[:y_start], crop[y_stop:] = rows[0], rows[-1]
        return torch.from_numpy(crop)


def _clamp_window(
    start: float, extent: float, length: int, size: int
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the image's pixel range in a window, and the crop's margins, along one axis.

    Args:
        start: The window's start, as a fraction of the image.
        extent: The window's length, as a fraction of the image.
        length: The image's length in pixels.
        size: The crop's length in pixels.
    """
    low, high = (min(max(float(edge), 0.0), 1.0) for edge in (start, start + extent))
    first = min(round(low * length), length - 1)
    content = min(max(round((high - low) / extent * size), 1), size)
    center = ((low + high) / 2 - start) / extent * size
    margin = min(max(math.floor(center - content / 2 + 0.499), 0), size - content)
    return (first, max(round(high * length), first + 1)), (margin, size - content - margin)


def _resize_pixels(pixels: Tensor, size: tuple[int, int], mode: str) -> Tensor:
    """Resize uint8 pixels. torch's vectorized kernels are several times faster than Pillow."""
    if mode not in ("bilinear", "bicubic"):  # torch has no antialiased version of the others.
        resampling = Image.Resampling[mode.upper()]
        return to_uint8(Image.fromarray(pixels.numpy()).resize(size[::-1], resampling))
    batch = pixels[None].permute(0, 3, 1, 2)
    return functional.interpolate(batch, size, mode=mode, antialias=True)[0].permute(1, 2, 0)


class ArrayCropReader(CropReader):
    """Keeps a small dataset on the device as uint8, and crops a batch in one operation."""

    pixels: Tensor

    @staticmethod
    def can_load(split: Split, size: Size, resize: int) -> bool:
        is_small = len(split) * count_pixels(size) * 3 <= MAX_RESIDENT_BYTES
        return isinstance(split.images, ArrayImages) and get_short_side(size) == resize and is_small

    def load(self, device: torch.device) -> Self:
        assert isinstance(self.split.images, ArrayImages)
        pixels = torch.from_numpy(self.split.images.pixels)
        if pixels.shape[1:3] != self.shape:
            pixels = super().read_eval_crops(np.arange(len(pixels)))
        self.pixels = pixels.to(device)
        return self

    def read_eval_crops(self, indices: np.ndarray) -> Tensor:
        return self.pixels[copy_to_device(indices, self.pixels.device)]

    def read_augmented_crops(
        self, indices: np.ndarray, uniforms: np.ndarray, flips: np.ndarray
    ) -> tuple[Tensor, np.ndarray]:
        windows = self._sample_frame_windows(uniforms, self.resize)
        rows, columns = ((np.arange(length) + 0.5) / length for length in self.shape)
        xs = windows[:, :1] + windows[:, 2:3] * np.where(flips[:, None], 1 - columns, columns)
        ys = windows[:, 1:2] + windows[:, 3:] * rows
        coordinates = np.concatenate([xs, ys], axis=1).astype(np.float32) * 2 - 1
        x, y = copy_to_device(coordinates, self.pixels.device).split([len(columns), len(rows)], 1)
        grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)
        images = to_float_batch(self.read_eval_crops(indices))
        padding = "border" if self._fits_frame else "reflection"  # A reflection is a mirror image.
        crops = functional.grid_sample(images, grid, padding_mode=padding, align_corners=False)
        return crops.contiguous(memory_format=get_memory_format()), windows


def transform_boxes(corners: np.ndarray, windows: np.ndarray, flips: np.ndarray) -> Tensor:
    """Convert boxes from fractions of their images to fractions of their crops."""
    from torchvision.transforms.v2 import functional as transforms
    from torchvision.tv_tensors import BoundingBoxes

    unit = 100_000  # torchvision's windows are integers, so use a fine grid
    results = []
    for box, window, flip in zip(corners, (windows * unit).round().astype(int), flips, strict=True):
        left, top, width, height = window.tolist()
        boxes = BoundingBoxes(torch.from_numpy(box * unit), format="XYXY", canvas_size=(unit, unit))
        boxes = transforms.resized_crop(boxes, top, left, height, width, [unit, unit])
        results.append((transforms.horizontal_flip(boxes) if flip else boxes).as_subclass(Tensor))
    return torch.cat(results) / unit
