"""The perceptual signature: 32 bytes that are close for near-duplicate images.

Checkpoints store signatures, so a change to this computation needs a new key in the manifest.
"""

import hashlib
import math
from typing import BinaryIO

import numpy as np
from PIL import Image, JpegImagePlugin
from scipy.fft import dct

from vgg_lab.data.images import Images
from vgg_lab.data.reading import MAX_PIXELS

SIGNATURE_LENGTH = 32
SIGNATURE_SCALE = 256  # the int8 value of a distance of 1; unrelated images are about 0.8 apart
THUMBNAIL_SIZE = 32
_LUMA_ORDER, _CHROMA_ORDER = 12, 3  # DCT coefficients per axis
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def read_thumbnail(
    images: Images, index: int, max_size: int
) -> tuple[Image.Image, tuple[int, int]]:
    """Return an image with each dimension reduced to at most `max_size`, and its full size."""
    full_size: list[int] = []

    def get_detail(width: int, height: int) -> float:
        full_size[:] = width, height
        return max_size / min(width, height)

    image = images.read(index, get_detail)
    box = None
    if full_size:  # A JPEG decoded at 1/2, 1/4 or 1/8 scale ends in a partial pixel.
        reduction = 2 ** round(math.log2(max(full_size) / max(image.size)))
        right, bottom = (length / reduction for length in full_size)
        box = (0, 0, min(right, image.width), min(bottom, image.height))
    size = min(max_size, image.width), min(max_size, image.height)
    width, height = full_size or image.size
    return image.resize(size, Image.Resampling.BILINEAR, box), (width, height)


def read_jpeg_thumbnail(stream: BinaryIO) -> Image.Image:
    """Decode a JPEG for `compute_signatures`, which needs neither orientation nor profile."""
    image = JpegImagePlugin.JpegImageFile(stream)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"The image has more than {MAX_PIXELS} pixels.")
    _, box = image.draft(None, (2 * THUMBNAIL_SIZE,) * 2) or (None, None)
    thumbnail = image.resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BILINEAR, box)
    return thumbnail if thumbnail.mode == "RGB" else thumbnail.convert("RGB")


def _create_projection(feature_count: int) -> np.ndarray:
    """Return a fixed random matrix. It comes from a hash, as NumPy's generators may change."""
    stream = hashlib.shake_128(b"vgg_lab signature").digest(feature_count * SIGNATURE_LENGTH)
    signs = np.where(np.frombuffer(stream, np.uint8) & 1, 1.0, -1.0).reshape(feature_count, -1)
    # Magnitudes are all positive. Centring removes that common part, which would overflow int8.
    return ((signs - signs.mean(axis=0)) / np.sqrt(SIGNATURE_LENGTH)).astype(np.float32)


_BASIS = dct(np.eye(THUMBNAIL_SIZE, dtype=np.float32), axis=0, norm="ortho")[:_LUMA_ORDER]
# A natural image's amplitude falls with frequency, so higher frequencies are amplified.
_WEIGHTS = np.hypot(*np.mgrid[:_LUMA_ORDER, :_LUMA_ORDER]).astype(np.float32) ** 0.75
TO_LUMA_CHROMA = np.stack([LUMA_WEIGHTS, *(np.eye(3, dtype=np.float32)[::2] - LUMA_WEIGHTS)])
# The colour transform and the DCT of a row of interleaved RGB values, in one matrix.
_ROW_BASIS = np.einsum("pc,kx->pkxc", TO_LUMA_CHROMA, _BASIS).reshape(3 * _LUMA_ORDER, -1)
_PROJECTION = _create_projection(_LUMA_ORDER**2 + 2 * _CHROMA_ORDER**2)


def compute_signatures(thumbnails: np.ndarray) -> np.ndarray:
    """Return an int8 row for each RGB thumbnail; it is zero for an image of one colour.

    A row is invariant to contrast, mirroring and rotation by 90 degrees. It is a projection of
    DCT magnitudes without their signs, so it has no inverse transform.
    """
    # The square root attenuates highlights, where brightening clips.
    values = np.sqrt(thumbnails + np.float32(8)).reshape(len(thumbnails), THUMBNAIL_SIZE, -1)
    spectra = (_BASIS @ values).reshape(-1, 3 * THUMBNAIL_SIZE) @ _ROW_BASIS.T
    spectra = np.abs(spectra).reshape(-1, _LUMA_ORDER, 3, _LUMA_ORDER).transpose(2, 0, 1, 3)
    spectra = spectra * _WEIGHTS
    # Sorting each coefficient with its transpose gives the invariance to rotation.
    transposed, upper = spectra.swapaxes(2, 3), np.tri(_LUMA_ORDER, dtype=bool)
    spectra = np.where(upper, np.maximum(spectra, transposed), np.minimum(spectra, transposed))
    parts = (spectra[0], *spectra[1:, :, :_CHROMA_ORDER, :_CHROMA_ORDER])
    features = np.concatenate([part.reshape(len(thumbnails), -1) for part in parts], axis=1)
    norms = np.linalg.norm(features, axis=1, keepdims=True)
    features *= np.where(norms > 1, SIGNATURE_SCALE / norms.clip(min=1), 0)
    return (features @ _PROJECTION).round().clip(-127, 127).astype(np.int8)
