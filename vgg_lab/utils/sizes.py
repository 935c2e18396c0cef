"""Input sizes: an integer for a square, or (height, width)."""

from typing import Any

from vgg_lab.utils.errors import UserError, require_number

Size = int | tuple[int, int]
MAX_LENGTH = 16384


def normalize_size(size: Any) -> Size:
    """Validate a value of `data.image_size`. A square becomes an integer."""
    lengths = tuple(size) if isinstance(size, list | tuple) else (size, size)
    if len(lengths) != 2:
        raise UserError(f"data.image_size={size} must be an integer or [height,width].")
    for length in lengths:
        require_number("data.image_size", length, 1, MAX_LENGTH, integer=True)
    return lengths[0] if lengths[0] == lengths[1] else lengths


def get_shape(size: Size) -> tuple[int, int]:
    """Return the height and the width."""
    return (size, size) if isinstance(size, int) else size


def get_short_side(size: Size) -> int:
    return min(get_shape(size))


def count_pixels(size: Size) -> int:
    height, width = get_shape(size)
    return height * width


def scale_size(size: Size, short_side: int) -> Size:
    """Return the size with the aspect ratio of `size` and this short side."""
    height, width = (
        round(length * short_side / get_short_side(size)) for length in get_shape(size)
    )
    return height if height == width else (height, width)


def format_size(size: Size) -> str:
    return "x".join(map(str, get_shape(size))) if isinstance(size, tuple) else str(size)
