"""Pixel-level verification of candidate duplicates.

Compression, resampling and sensor noise leave a small residual everywhere, larger at edges. A
different object leaves a large residual somewhere. So the residual is bounded at every pixel.
"""

from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import ndimage

from vgg_lab.data.duplicates.signatures import LUMA_WEIGHTS, THUMBNAIL_SIZE, read_thumbnail
from vgg_lab.data.images import Images
from vgg_lab.data.reading import UnreadableImageError

_DECODED_SIZE = 256
_ORIENTATIONS = (None, *Image.Transpose)
_MIN_CORRELATION = 0.93
_MAX_GAIN = 2.0
_MAX_PIXEL_NOISE = 9.0  # 8-bit levels; above it, noise may be the texture of another object


@dataclass
class Sample:
    """An image that is decoded for comparison."""

    image: Image.Image
    size: tuple[int, int]  # before it was reduced
    luma: np.ndarray  # its thumbnail in each of `_ORIENTATIONS`, as zero-mean unit vectors


@dataclass
class SampleReader:
    """Reads the distinct images of several collections by their index, which is a graph node."""

    collections: list[Images]
    offsets: np.ndarray  # each collection's first row
    rows: np.ndarray  # a row for each distinct image

    def read(self, node: int) -> Sample | None:
        part = int(np.searchsorted(self.offsets, self.rows[node], side="right")) - 1
        index = int(self.rows[node] - self.offsets[part])
        try:
            image, size = read_thumbnail(self.collections[part], index, _DECODED_SIZE)
        except (OSError, UnreadableImageError):
            return None
        thumbnail = image.resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BILINEAR).convert("L")
        views = [_apply_orientation(thumbnail, orientation) for orientation in _ORIENTATIONS]
        luma = np.stack(views).reshape(len(views), -1).astype(np.float32)
        luma -= luma[0].mean()
        return Sample(image, size, luma / max(float(np.linalg.norm(luma[0])), 1e-6))


def is_duplicate(first: Sample, second: Sample) -> bool:
    """Return whether two images differ only in orientation, size, exposure, coding and noise."""
    correlations = second.luma @ first.luma[0]
    best_index = int(correlations.argmax())
    if correlations[best_index] < _MIN_CORRELATION:
        return False
    images = [first.image, _apply_orientation(second.image, _ORIENTATIONS[best_index])]
    width, height = map(min, images[0].size, images[1].size)
    # Half the lower resolution averages out most JPEG and resampling artefacts.
    size = max(width // 2, min(width, 8)), max(height // 2, min(height, 8))
    dark, bright = (_resize(image, size) for image in images)
    if dark.sum() > bright.sum():
        dark, bright, images = bright, dark, images[::-1]
    curve = _fit_tone_curve(dark, bright)
    if curve is None:
        return False
    exposure_change = np.abs(curve - np.arange(256))[int(dark.min()) : int(dark.max()) + 1].max()
    if exposure_change > 1:
        images[0] = images[0].point(curve.tolist() * 3)  # at full size, as clipping is not linear
        dark = _resize(images[0], size)
    noise = _measure_noise_if_equal(dark, bright, exposure_change)
    if noise is None or noise < _MAX_PIXEL_NOISE / 4:
        return noise is not None
    residual = np.subtract(*(_resize(image, (width, height)) for image in images)) @ LUMA_WEIGHTS
    return _estimate_noise(residual.ravel()[::3]) <= _MAX_PIXEL_NOISE


def _measure_noise_if_equal(
    first: np.ndarray, second: np.ndarray, exposure_change: float
) -> float | None:
    """Return the noise level of two RGB arrays, if noise and resampling explain their residual.

    All limits are in 8-bit levels. `benchmarks.near_copies` measures their effect.
    """
    lumas = first @ LUMA_WEIGHTS, second @ LUMA_WEIGHTS
    residual = lumas[0] - lumas[1]
    error = np.abs(residual)
    # The minimum keeps only the edges that both images have.
    edges = np.minimum(*(ndimage.morphological_gradient(luma, 3) for luma in lumas))
    noise = _estimate_noise(error[edges <= np.median(edges)])
    if error.std() > min(1.5 + 3 * noise, 6):
        return None
    # Blur and aliasing affect all edges, so the typical edge sets the tolerance for each.
    is_strong = edges >= max(edges.mean(), 1)
    edge_noise = float(np.median(error[is_strong] / edges[is_strong])) if is_strong.any() else 0
    # A clipped or painted background has no noise, and must not set the tolerance for textures.
    is_textured = edges > 2
    texture_noise = max(noise, _estimate_noise(error[is_textured])) if is_textured.any() else noise
    local_noise = np.where(is_textured, min(texture_noise, noise + 1.5), noise)
    tolerance = 2 + 4.5 * local_noise + (0.15 + 8 * edge_noise) * edges + 0.1 * exposure_change
    tolerance += 0.04 * ndimage.maximum_filter(edges, 7)  # JPEG ringing fills an edge's block
    if (error > tolerance).any():
        return None
    # Blur and aliasing cancel within a neighbourhood, unlike a shifted or different outline.
    max_deviation = (0.01 + 0.012 * noise) * (lumas[0].std() + 10)
    if ndimage.gaussian_filter(residual, 1.5).std() > max_deviation:
        return None
    # JPEG stores chroma at a lower resolution and precision.
    chroma = ndimage.uniform_filter((first - second)[..., ::2] - residual[..., None], (3, 3, 1))
    return noise if (np.abs(chroma) <= tolerance[..., None] + 16).all() else None


def _estimate_noise(residual: np.ndarray) -> float:
    """Return the standard deviation that the median absolute value implies for Gaussian noise."""
    return 1.48 * float(np.median(np.abs(residual)))


def _resize(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR), np.float32)


def _fit_tone_curve(dark: np.ndarray, bright: np.ndarray) -> np.ndarray | None:
    """Return the lookup table that maps all channels of `dark` to `bright`, if it is plausible."""
    step = 6 * (dark.size // 20_000) + 1  # not a multiple of 3, so that it samples each channel
    source, target = dark.ravel()[::step] / np.float64(255), bright.ravel()[::step]
    if (unclipped := target < 235).sum() > 16:
        source, target = source[unclipped], target[unclipped]
    if not 1 / _MAX_GAIN <= (target.std() + 1) / (255 * source.std() + 1) <= _MAX_GAIN:
        return None
    design = np.stack([np.ones_like(source), source, source**2])
    # The ridge term keeps the curve linear unless the samples show a gamma.
    gram = design @ design.T + np.diag([1e-3, 1e-3, 3e-4 * len(source)])
    coefficients = np.linalg.solve(gram, design @ (target - 255 * source))
    levels = np.arange(256)
    curve = levels + np.polynomial.polynomial.polyval(levels / 255, coefficients)
    return curve.clip(0, 255).round().astype(np.uint8)


def _apply_orientation(image: Image.Image, orientation: Image.Transpose | None) -> Image.Image:
    return image if orientation is None else image.transpose(orientation)
