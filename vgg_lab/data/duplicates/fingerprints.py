"""Fingerprints identify images by their contents, independently of their paths."""

import contextlib
import functools
import hashlib
import io
import os
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from PIL import Image

from vgg_lab.data.duplicates import array_cache, signatures
from vgg_lab.data.duplicates.alignment import EMBEDDING_LENGTH, compute_color_embeddings
from vgg_lab.data.duplicates.signatures import SIGNATURE_LENGTH, THUMBNAIL_SIZE, compute_signatures
from vgg_lab.data.images import (
    ArrayImages,
    EncodedImages,
    FileImages,
    Images,
    PackedImages,
    reset_decode_options,
)
from vgg_lab.data.reading import UnreadableImageError
from vgg_lab.data.workers import map_batches

UNREADABLE = 0  # the digest of a file that cannot be read


@dataclass(frozen=True)
class Descriptor:
    """A method that computes an int8 vector from an image's thumbnail."""

    name: str
    length: int
    compute: Callable[[Sequence[Image.Image]], np.ndarray]
    read_jpeg: Callable[[BinaryIO], Image.Image] | None = None  # faster than `Images.read`


def _compute_descriptors(thumbnails: Sequence[Image.Image]) -> np.ndarray:
    data = np.frombuffer(b"".join(image.tobytes() for image in thumbnails), np.uint8)
    pixels = data.reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)
    parts = np.split(pixels, range(16, len(pixels), 16))  # which fit in the CPU's cache
    return np.block([[compute_signatures(part), compute_color_embeddings(part)] for part in parts])


_LENGTH = SIGNATURE_LENGTH + EMBEDDING_LENGTH
SIGNATURE = Descriptor("signature", _LENGTH, _compute_descriptors, signatures.read_jpeg_thumbnail)


@dataclass
class ImageFingerprints:
    """A row for each image of a collection."""

    digests: np.ndarray  # uint64, equal for exact duplicates
    descriptors: np.ndarray  # int8, from a `DescriptorExtractor`; without one, it has no columns
    white_levels: np.ndarray  # uint16; 0 for 8-bit images
    stamps: np.ndarray  # from `compute_stamps`, before the files were read

    @property
    def signatures(self) -> np.ndarray:
        return self.descriptors[:, :SIGNATURE_LENGTH]

    def take(self, indices: np.ndarray) -> "ImageFingerprints":
        return ImageFingerprints(*(array[indices] for array in vars(self).values()))


def compute_fingerprints(
    images: Images,
    descriptor: Descriptor | None = None,
    workers: int | None = None,
    use_cache: bool = True,
) -> ImageFingerprints:
    """Fingerprint the images. The result for a file is cached until the file changes.

    Args:
        images: Any collection of images.
        descriptor: What to compute besides digests. Without one, no JPEG is decoded.
        workers: The number of processes that read files.
        use_cache: False for a subset, which would evict the rest of its collection.
    """
    count = len(images.names)
    result = ImageFingerprints(
        np.zeros(count, np.uint64),
        np.zeros((count, descriptor.length if descriptor else 0), np.int8),
        np.zeros(count, np.uint16),
        compute_stamps(images),
    )
    use_cache = use_cache and count >= array_cache.MIN_CACHED_COUNT
    if isinstance(images, ArrayImages) and not descriptor:
        result.digests[:] = [compute_digest(pixels.tobytes()) for pixels in images.pixels]
    elif not (use_cache and isinstance(images, FileImages | PackedImages)):
        _fill_missing(result, images, descriptor, workers)
    else:
        location = images.root.resolve() if isinstance(images, FileImages) else images.pack
        key = repr((location, images.names[0], descriptor and descriptor.name))
        with array_cache.lock_cache_file(compute_digest(key.encode())) as file:
            if cached := array_cache.load_arrays(file, list(vars(result))):
                stamps = result.stamps, cached["stamps"]
                _, rows, cached_rows = np.intersect1d(*stamps, return_indices=True)
                for name, array in vars(result).items():
                    array[rows] = cached[name][cached_rows]
            if _fill_missing(result, images, descriptor, workers):
                array_cache.save_arrays(file, vars(result))
    return result


def compute_stamps(images: Images) -> np.ndarray:
    """Return a number for each image that changes when its file does."""
    if isinstance(images, PackedImages):
        return images.spans[:, 0].copy()
    if not isinstance(images, FileImages):
        return np.zeros(len(images.names), np.int64)
    root = os.fsencode(os.path.join(images.root, ""))

    def compute_stamp(name: bytes) -> int:
        try:
            status = os.stat(name if os.path.isabs(name) else root + name)
        except OSError:
            return zlib.crc32(name)
        return hash((zlib.crc32(name), status.st_size, status.st_mtime_ns, status.st_ctime_ns))

    return np.fromiter(map(compute_stamp, images.names), np.int64)


def compute_digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def _fill_missing(
    result: ImageFingerprints, images: Images, descriptor: Descriptor | None, workers: int | None
) -> bool:
    """Read the images that have no digest yet, and return whether there were any."""
    missing = np.flatnonzero(result.digests == UNREADABLE)
    images = reset_decode_options(images)
    read = functools.partial(_read_batch, images, descriptor)
    for rows, *columns in map_batches(read, missing, 256, workers, "Fingerprinting"):
        result.digests[rows], result.descriptors[rows], result.white_levels[rows] = columns
    return len(missing) > 0


def _read_batch(images: Images, descriptor: Descriptor | None, indices: np.ndarray) -> tuple:
    """Return `indices`, and the digests, descriptors and white levels of those images."""
    digests, levels = np.zeros(len(indices), np.uint64), np.zeros(len(indices), np.uint16)
    thumbnails = {UNREADABLE: Image.new("RGB", (THUMBNAIL_SIZE,) * 2)}
    with warnings.catch_warnings(action="ignore"):  # about corrupt EXIF blocks
        for row, index in enumerate(indices):
            with contextlib.suppress(OSError, UnreadableImageError):  # The loader reports these.
                digests[row], levels[row] = _read_digest(images, index, descriptor, thumbnails)
    if not descriptor:
        return indices, digests, np.zeros((len(indices), 0), np.int8), levels
    batch = [thumbnails[digest] for digest in digests.tolist()]
    return indices, digests, descriptor.compute(batch), levels


def _read_digest(
    images: Images, index: int, descriptor: Descriptor | None, thumbnails: dict[int, Image.Image]
) -> tuple[int, int]:
    """Return the image's digest and white level, and add its thumbnail to `thumbnails`."""
    digest = None
    if isinstance(images, EncodedImages):
        with images.open(index) as stream:
            digest = _compute_jpeg_digest(stream)
            if digest and (not descriptor or digest in thumbnails):
                return digest, 0
            if digest and descriptor and descriptor.read_jpeg:
                stream.seek(0)
                with contextlib.suppress(Exception):  # `Images.read` classifies Pillow's errors.
                    thumbnails[digest] = descriptor.read_jpeg(io.BytesIO(stream.read()))
                    return digest, 0
    image = images.read(index, (lambda *size: 96 / min(size)) if digest else None)
    digest = digest or compute_digest(image.tobytes())
    if descriptor:
        thumbnails[digest] = image.resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BILINEAR)
    return digest, image.info.get("white_level") or 0


def _compute_jpeg_digest(stream: BinaryIO) -> int | None:
    """Hash a JPEG's length and two byte ranges, which identify it. Return None for other files."""
    if stream.read(2) != b"\xff\xd8":
        return None
    length = stream.seek(0, os.SEEK_END)
    sample = str(length).encode()
    for start in (length // 2, length):
        stream.seek(max(0, start - 4096))
        sample += stream.read(4096)
    return compute_digest(sample)
