"""Saving a command's output images."""

import re
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image
from torch.utils.tensorboard import SummaryWriter

from vgg_lab.visualization.canvas import save_png


class ImageWriter:
    """Writes images to a run directory, as PNG files and as TensorBoard events."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.writer = directory, SummaryWriter(str(directory))

    def add(self, source: str, tag: str, image: Image.Image) -> str:
        """Save an image derived from the file `source`, and return its unique file name."""
        stem = re.sub(r"[^\w -]", "_", Path(source).stem)[:60]
        name, count = f"{stem}_{tag}", 1
        while (self.directory / f"{name}.png").exists():
            count += 1
            name = f"{stem}_{count}_{tag}"
        self.writer.add_image(f"{tag}/{name}", np.asarray(image), dataformats="HWC")
        return save_png(image, self.directory / f"{name}.png").name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.writer.close()
