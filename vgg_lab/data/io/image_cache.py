"""A cache of decoded images that all of a loader's workers share."""

import contextlib
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable
from multiprocessing.heap import Arena

import numpy as np
import psutil
import torch
from torch import Tensor

_HEADER_BYTES = 8  # the height and the width, which are zero until the pixels are stored


class ImageCache:
    """A slot for each image, in an anonymous sparse temporary file.

    The OS keeps the file in the page cache if it fits, and deletes it when the process exits.

    Args:
        count: The number of images.
        slot_bytes: The maximum size of a cached image. A larger one is decoded on every read.
    """

    def __init__(self, count: int, slot_bytes: int) -> None:
        self._stride = _HEADER_BYTES + -(-slot_bytes // _HEADER_BYTES) * _HEADER_BYTES
        self._min_free_bytes = _get_free_disk_bytes() // 2
        self._arena = Arena(_HEADER_BYTES)  # an empty fallback, if the allocation fails
        with contextlib.suppress(OSError):
            self._arena = _allocate_shared_memory(count * self._stride)

    def get(self, index: int, decode: Callable[[int], Tensor]) -> Tensor:
        """Return the cached uint8 (H, W, 3), or `decode(index)`, which is cached if it fits."""
        slot = np.frombuffer(self._arena.buffer, np.uint8)[index * self._stride :][: self._stride]
        shape, payload = slot[:_HEADER_BYTES].view(np.int32), slot[_HEADER_BYTES:]
        if len(payload) and shape.all():
            return torch.from_numpy(payload[: 3 * shape.prod()].reshape(*shape, 3))
        pixels = decode(index)
        if pixels.numel() <= len(payload) and _get_free_disk_bytes() > self._min_free_bytes:
            payload[: pixels.numel()] = pixels.numpy().ravel()
            shape[:] = pixels.shape[:2]
        return pixels


def _allocate_shared_memory(size: int) -> Arena:
    """Return an Arena, which multiprocessing can pass to a worker under any start method."""
    if sys.platform == "win32":  # There, an Arena is RAM and is reserved in full.
        return Arena(min(size, psutil.virtual_memory().available // 32 * _HEADER_BYTES))
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        arena = Arena(size, os.dup(file.fileno()))
    weakref.finalize(arena, os.close, arena.fd)
    return arena


def _get_free_disk_bytes() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free
