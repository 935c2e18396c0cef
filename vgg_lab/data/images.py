"""Indexed collections of images: in memory, in files, or packed into one file."""

import io
import os
from abc import abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np
from PIL import Image

from vgg_lab.data.reading import DetailCallback, read_image


class Images(Protocol):
    """The interface of an image collection."""

    names: np.ndarray  # bytes or numbers that identify the images within their collection

    def get_path(self, index: int) -> str:
        """Return the image's display name for messages and tables."""

    def read(self, index: int, detail: DetailCallback | None = None) -> Image.Image:
        """Return the image as upright RGB."""

    def take(self, indices: np.ndarray) -> "Images":
        """Return a collection of only these images."""


@dataclass
class ArrayImages:
    """Images of one size, in memory."""

    pixels: np.ndarray  # uint8, (N, height, width, 3)
    names: np.ndarray
    origin: str

    def get_path(self, index: int) -> str:
        return f"{self.origin}#{self.names[index]}"

    def read(self, index: int, detail: DetailCallback | None = None) -> Image.Image:
        return Image.fromarray(self.pixels[index])

    def take(self, indices: np.ndarray) -> "ArrayImages":
        return replace(self, pixels=self.pixels[indices], names=self.names[indices])


@dataclass(kw_only=True)
class EncodedImages(Images):
    """Images that are decoded when they are read. `read_image` explains the two options."""

    white_level: int | None = None
    use_profile: bool = True

    @abstractmethod
    def get_file(self, index: int) -> Path | BinaryIO:
        """Return the image's path, or a stream of its bytes."""

    def open(self, index: int) -> BinaryIO:
        file = self.get_file(index)
        return file.open("rb", buffering=0) if isinstance(file, Path) else file

    def read(self, index: int, detail: DetailCallback | None = None) -> Image.Image:
        file, name = self.get_file(index), self.get_path(index)
        return read_image(file, name, detail, self.white_level, self.use_profile)


@dataclass
class FileImages(EncodedImages):
    """Image files, by their paths below `root`."""

    root: Path
    names: np.ndarray

    def get_path(self, index: int) -> str:
        return str(self.get_file(index))

    def get_file(self, index: int) -> Path:
        return self.root / os.fsdecode(self.names[index])

    def take(self, indices: np.ndarray) -> "FileImages":
        return replace(self, names=self.names[indices])


@dataclass
class PackedImages(EncodedImages):
    """Encoded images that are concatenated in one file."""

    pack: Path
    spans: np.ndarray  # (N, 2): start and end
    names: np.ndarray

    def get_path(self, index: int) -> str:
        return os.fsdecode(self.names[index])

    def get_file(self, index: int) -> BinaryIO:
        start, end = self.spans[index]
        with self.pack.open("rb") as stream:
            stream.seek(start)
            return io.BytesIO(stream.read(end - start))

    def take(self, indices: np.ndarray) -> "PackedImages":
        return replace(self, spans=self.spans[indices], names=self.names[indices])


def reset_decode_options(images: Images) -> Images:
    """Return the same images, decoded independently of any config value."""
    if isinstance(images, EncodedImages):
        return replace(images, white_level=None, use_profile=False)
    return images
