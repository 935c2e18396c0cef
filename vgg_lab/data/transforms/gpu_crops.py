"""Decoding and cropping training JPEGs on the GPU with nvJPEG."""

import contextlib
import io
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vgg_lab.data.batch import copy_to_device
from vgg_lab.data.images import EncodedImages
from vgg_lab.data.reading import read_jpeg_header
from vgg_lab.data.transforms.crops import Box, CropReader

# nvJPEG decodes a whole batch at full size, whereas the CPU can decode a large file at 1/8.
MAX_PIXEL_COUNT = 4_000_000
# For each EXIF orientation, whether to transpose the image, and which axes to flip after that.
_ORIENTATIONS = {
    2: (False, [2]),
    3: (False, [1, 2]),
    4: (False, [1]),
    5: (True, []),
    6: (True, [2]),
    7: (True, [1, 2]),
    8: (True, [1]),
}


class PendingCrop(NamedTuple):
    """A crop whose JPEG is still encoded."""

    row: int
    byte_count: int
    orientation: int
    box: Box  # in the upright image
    cpu_arguments: tuple[int, np.ndarray, bool]  # of `CropReader.read_crop`


@dataclass
class EncodedBatch:
    """What a loader worker returns instead of a batch's pixels."""

    data: Tensor  # the files of `pending`, concatenated
    pending: list[PendingCrop]
    cpu_crops: dict[int, np.ndarray]  # by row, the crops that the CPU has decoded

    def pin_memory(self) -> "EncodedBatch":
        return self  # nvJPEG parses the files on the host.


class GpuCropReader(CropReader):
    """Workers read files and choose crops, and `decode` computes them on the device.

    The CPU handles any image that nvJPEG cannot decode, and any crop that exceeds its image.
    """

    def copy_with_cache(self, is_eval: bool) -> CropReader:
        return super().copy_with_cache(is_eval) if is_eval else self

    def read_augmented_crops(
        self, indices: np.ndarray, uniforms: np.ndarray, flips: np.ndarray
    ) -> tuple[Any, np.ndarray]:
        batch, contents = EncodedBatch(torch.empty(0), [], {}), bytearray()
        windows = np.empty((len(indices), 4))
        for row, index in enumerate(indices.tolist()):
            arguments = index, uniforms[row : row + 1], bool(flips[row])
            if plan := self._plan_crop(*arguments[:2]):
                content, orientation, box, windows[row] = plan
                batch.pending.append(PendingCrop(row, len(content), orientation, box, arguments))
                contents += content
            else:
                crop, windows[row] = self.read_crop(*arguments)
                batch.cpu_crops[row] = crop.numpy()
        batch.data = torch.from_numpy(np.frombuffer(contents, np.uint8))
        return batch, windows

    def decode(self, batch: EncodedBatch, device: torch.device) -> Tensor:
        """Return the crops as uint8 (N, height, width, 3) on `device`."""
        crops = {row: copy_to_device(crop, device) for row, crop in batch.cpu_crops.items()}
        files = batch.data.split([pending.byte_count for pending in batch.pending])
        images = _decode_jpegs(list(files), device) if batch.pending else []
        for pending, image in zip(batch.pending, images, strict=True):
            if image is None:
                crop, _ = self.read_crop(*pending.cpu_arguments)
                crops[pending.row] = copy_to_device(crop, device)
            else:
                crops[pending.row] = self._crop_and_resize(image, pending)
        return torch.stack([crops[row] for row in range(len(crops))])

    def _plan_crop(self, index: int, uniforms: np.ndarray) -> tuple[bytes, int, Box, Any] | None:
        """Return the file, its orientation, the crop's box and its window, if nvJPEG applies."""
        images = self.split.images
        assert isinstance(images, EncodedImages)
        try:
            with images.open(index) as stream:
                content = stream.read()
        except OSError:
            return None  # `read_crop` reports the file.
        # nvJPEG would fill in a truncated file without an error.
        if not content.endswith(b"\xff\xd9"):
            return None
        header = read_jpeg_header(io.BytesIO(content), images.get_path(index), images.use_profile)
        if header is None:
            return None
        width, height, orientation = header
        if width * height > MAX_PIXEL_COUNT:
            return None
        box = self.find_inner_box(uniforms, width, height)
        return box and (content, orientation, box, np.array(box) / ((width, height) * 2))

    def _crop_and_resize(self, image: Tensor, pending: PendingCrop) -> Tensor:
        is_transposed, flipped_axes = _ORIENTATIONS.get(pending.orientation, (False, []))
        image = image.mT if is_transposed else image
        image = image.flip(flipped_axes) if flipped_axes else image
        left, top, width, height = pending.box
        region = image[None, :, top : top + height, left : left + width].float()
        mode = self.policy.interpolation
        crop = functional.interpolate(region, self.shape, mode=mode, antialias=True)
        crop = crop[0].round_().clamp_(0, 255).byte().permute(1, 2, 0)
        return crop.flip(1) if pending.cpu_arguments[2] else crop


def _decode_jpegs(files: list[Tensor], device: torch.device) -> list[Any]:
    """Return each file as uint8 (3, H, W), or None if nvJPEG rejects it."""
    from torchvision import io as image_io  # which takes seconds to import

    with contextlib.suppress(RuntimeError):
        return image_io.decode_jpeg(files, image_io.ImageReadMode.RGB, device)
    if len(files) == 1:
        return [None]
    middle = len(files) // 2
    return _decode_jpegs(files[:middle], device) + _decode_jpegs(files[middle:], device)
