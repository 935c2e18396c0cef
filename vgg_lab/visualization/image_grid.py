"""Image grids and bounding boxes."""

import math
import operator
from collections.abc import Sequence

from PIL import Image, ImageDraw

from vgg_lab.visualization.canvas import TEXT_COLOR, load_font, truncate_text

_GAP, _LINE_HEIGHT = 6, 15


def draw_image_grid(
    images: Sequence[Image.Image],
    captions: Sequence[Sequence[str]] = (),
    columns: int = 8,
    cell: int = 128,
) -> Image.Image:
    """Draw `images` in a grid of `cell`-pixel tiles, each with its aspect ratio and caption."""
    columns = min(columns, len(images))
    tiles = [resize_to_fit(image, cell, nearest=max(image.size) * 2 <= cell) for image in images]
    height = max(tile.height for tile in tiles)
    stride = cell + _GAP, height + _GAP + _LINE_HEIGHT * max(map(len, captions), default=0)
    rows = math.ceil(len(tiles) / columns)
    grid = Image.new("RGB", (columns * stride[0] + _GAP, rows * stride[1] + _GAP), "white")
    draw = ImageDraw.Draw(grid)
    for index, tile in enumerate(tiles):
        left, top = _GAP + index % columns * stride[0], _GAP + index // columns * stride[1]
        grid.paste(tile, (left, top + height - tile.height))
        for line, text in enumerate(captions[index] if captions else ()):
            y = top + height + 1 + line * _LINE_HEIGHT
            draw.text((left, y), truncate_text(text, cell), TEXT_COLOR, load_font())
    return grid


def resize_to_fit(image: Image.Image, max_size: float, nearest: bool = False) -> Image.Image:
    """Scale `image` so that its longer edge is `max_size`, with Lanczos resampling by default."""
    scale = max_size / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.NEAREST if nearest else Image.Resampling.LANCZOS)


def make_thumbnail(image: Image.Image, max_size: int) -> Image.Image:
    """Return a copy of `image` whose long side is at most `max_size`."""
    copy = image.copy()
    copy.thumbnail((max_size, max_size))
    return copy


def draw_box(image: Image.Image, corners: Sequence[float], color: str, text: str = "") -> None:
    """Draw a box whose corners are fractions of the image, in place."""
    left, top, right, bottom = map(operator.mul, corners, image.size * 2)
    draw, size = ImageDraw.Draw(image), max(12, max(image.size) // 32)
    draw.rectangle((left, top, right, bottom), outline=color, width=max(2, max(image.size) // 160))
    if text:
        text, position = truncate_text(text, image.width - left, size), (left + 2, top + 1)
        draw.rectangle(draw.textbbox(position, text, load_font(size), stroke_width=2), fill=color)
        draw.text(position, text, "white", load_font(size))
