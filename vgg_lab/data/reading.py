"""The image reader, which decodes every supported format to upright 8-bit sRGB."""

import contextlib
import math
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin, TiffImagePlugin

from vgg_lab.data.io import colors, dicom
from vgg_lab.data.io.formats import describe_format
from vgg_lab.data.io.jpeg import skip_lower_rows
from vgg_lab.utils.errors import UserError, format_install_hint

MAX_PIXELS = 250_000_000
_EXTENSIONS = "jpg jpeg jpe jfif png gif bmp tif tiff webp avif ppm pgm heic heif".split()
SUFFIXES = (*(f".{extension}" for extension in _EXTENSIONS), *dicom.SUFFIXES)
_FORMATS: tuple[str, ...] = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "PPM", "AVIF")
with contextlib.suppress(ModuleNotFoundError):  # the `heic` extra
    import pillow_heif

    pillow_heif.register_heif_opener()
    _FORMATS += ("HEIF",)
# Image editors write profiles and histories that are longer than Pillow's limit of 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Given an image's upright width and height, the fraction of that resolution which is needed.
# A second number is the fraction of its rows that is needed, from the top.
DetailCallback = Callable[[int, int], float | tuple[float, float]]


class UnreadableImageError(UserError):
    """A file cannot be decoded. The message names it."""


def read_image(
    file: Path | BinaryIO,
    name: str = "",
    detail: DetailCallback | None = None,
    white_level: int | None = None,
    use_profile: bool = True,
) -> Image.Image:
    """Decode a file. For a 16-bit file, the result's `info["white_level"]` is the level used.

    Args:
        file: The file's path, or a stream of its bytes.
        name: The file's name in error messages.
        detail: Returns the fraction of a JPEG's resolution to decode, which is faster.
        white_level: The value of white in a 16-bit file. By default, it is inferred.
        use_profile: Whether to convert from the file's colour profile to sRGB.
    """
    with _open_checked(file, name) as image:
        if detail is not None:
            fractions = detail(*_get_upright_size(image))
            fraction, row_fraction = fractions if isinstance(fractions, tuple) else (fractions, 1)
            width, height = (math.ceil(length * fraction) for length in image.size)
            image.draft(None, (width, height))
            if image.format == "JPEG" and _get_orientation(image) not in _EXIF_TRANSPOSES:
                skip_lower_rows(image, row_fraction)
        is_premultiplied = _keep_premultiplied(image)
        is_16_bit_rgb = _is_16_bit_rgb(image)
        if isinstance(image, ImageFile.ImageFile):
            image.decodermaxblock = 1 << 22  # restarts cost 6%
        image.load()
        values = _read_16_bit_rgb(image, file, name) if is_16_bit_rgb else None
        pixels, level = _reduce_bit_depth(image, white_level, values)
        if is_premultiplied and colors.is_alpha_band(pixels.getchannel("A")):
            pixels = Image.frombytes("RGBa", pixels.size, pixels.tobytes()).convert("RGBA")
        rgb = _apply_metadata(image, pixels, use_profile)
        rgb.info["white_level"] = level
        return rgb


def to_upright_rgb(image: Image.Image, white_level: int | None = None) -> Image.Image:
    """Apply the conversions of `read_image` to a PIL image."""
    image.load()
    return _apply_metadata(image, _reduce_bit_depth(image, white_level)[0], use_profile=True)


def _reduce_bit_depth(
    image: Image.Image, white_level: int | None, rgb_values: np.ndarray | None = None
) -> tuple[Image.Image, int | None]:
    """Return 8-bit pixels, and the white level of a 16-bit image. RGB ones need `rgb_values`."""
    if image.mode == "F":
        return colors.to_eight_bits(np.asarray(image), 1), None
    if rgb_values is None and not image.mode.startswith("I"):
        return image, None
    values = np.asarray(image) if rgb_values is None else rgb_values
    level = white_level or colors.infer_white_level(values)
    if rgb_values is not None and level == colors.WHITE_LEVELS[-1]:
        return image, level  # Pillow has kept the high bytes.
    pixels = colors.to_eight_bits(values, level)
    if image.mode == "RGBA":
        pixels.putalpha(image.getchannel("A"))
    return pixels, level


def _apply_metadata(image: Image.Image, pixels: Image.Image, use_profile: bool) -> Image.Image:
    """Return the 8-bit `pixels` of `image` upright and in sRGB. Pillow rotates TIFFs on load."""
    photometric = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation)
    # Pillow inverts a white-is-zero TIFF only if it has at most 8 bits.
    if image.mode[0] in "IF" and (photometric == 0 or image.info.get("white_is_zero")):
        pixels = ImageOps.invert(pixels)
    has_extra_band = image.format == "TIFF" and pixels.mode in ("RGBA", "LA")
    if has_extra_band and not colors.is_alpha_band(pixels.getchannel("A")):
        pixels = pixels.convert(pixels.mode[:-1])
    transpose = _EXIF_TRANSPOSES.get(_get_orientation(image))
    rgb = colors.to_rgb(pixels, image.info.get("icc_profile") if use_profile else None)
    return rgb if transpose is None else rgb.transpose(transpose)


def _keep_premultiplied(image: Image.Image) -> bool:
    """Stop Pillow dividing a TIFF's colours by its fourth band, and return whether it would."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return False
    tiles: list[Any] = image.tile
    if not any(tile.args[0].startswith("RGBa") for tile in tiles):
        return False
    image.tile = [
        tile._replace(args=(tile.args[0].replace("RGBa", "RGBA"), *tile.args[1:])) for tile in tiles
    ]
    return True


def read_size(file: Path) -> tuple[int, int]:
    """Return the upright width and height, from the header alone."""
    with _open_checked(file, "") as image:
        return _get_upright_size(image)


def read_jpeg_header(file: BinaryIO, name: str, use_profile: bool) -> tuple[int, int, int] | None:
    """Return a JPEG's upright width, height and orientation, if it needs no colour conversion."""
    with _open_checked(file, name) as image:
        is_supported = image.format == "JPEG" and image.mode in ("RGB", "L")
        if not is_supported or (use_profile and colors.needs_conversion(image)):
            return None
        return *_get_upright_size(image), _get_orientation(image)


@contextlib.contextmanager
def _open_checked(file: Path | BinaryIO, name: str) -> Iterator[Image.Image]:
    name = name or str(file)
    # Pillow's limit is below the size of phone images. It is global, so it is restored.
    pillow_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # about corrupt EXIF blocks
            _open_image(file, name) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                size = f"{image.width}x{image.height}"
                raise ValueError(f"{size} is over the limit of {MAX_PIXELS:,} pixels")
            yield image
    except Image.UnidentifiedImageError:
        cause = describe_format(name) or f"it is not one of {', '.join(_FORMATS)}, DICOM."
        if name.lower().endswith((".heic", ".heif")) and "HEIF" not in _FORMATS:
            cause = f"HEIC images need a decoder. {format_install_hint('heic')}"
        raise UnreadableImageError(f"Cannot read {name}: {cause}") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many exception types
        raise UnreadableImageError(f"Cannot read {name}: {error}") from None
    finally:
        Image.MAX_IMAGE_PIXELS = pillow_limit


def _open_image(file: Path | BinaryIO, name: str) -> Image.Image:
    # A DICOM file's preamble may be a TIFF header, so the suffix is tested before Pillow's formats.
    if not (name.lower().endswith(dicom.SUFFIXES) and dicom.is_dicom(file)):
        try:
            return Image.open(file, formats=_FORMATS)
        except Image.UnidentifiedImageError:
            if not dicom.is_dicom(file):
                raise
    return dicom.decode_dicom(file, MAX_PIXELS)


def _get_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError):
        return 1  # A corrupt EXIF block does not affect the pixels.


def _get_upright_size(image: Image.Image) -> tuple[int, int]:
    is_transposed = image.format != "TIFF" and _get_orientation(image) in (5, 6, 7, 8)
    return (image.height, image.width) if is_transposed else image.size


def _is_16_bit_rgb(image: Image.Image) -> bool:
    """Return whether a file that is not yet loaded has 16 bits per RGB channel."""
    tags = getattr(image, "tag_v2", {})
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2
    if is_planar and tags[ExifTags.Base.BitsPerSample][1:2] == (16,):
        raise ValueError("its 16-bit colours are stored plane by plane. Save them interleaved.")
    return any(re.search("RGB[AX]?;16", str(tile.args)) for tile in getattr(image, "tile", ()))


def _read_16_bit_rgb(high: Image.Image, file: Path | BinaryIO, name: str) -> np.ndarray:
    """Return 16-bit RGB values. Pillow keeps the high bytes, or with swapped order the low."""

    def swap_order(mode: str) -> str:
        return mode[:-1] + ("L" if mode.endswith("B") else "B")

    with _open_checked(file, name) as low:
        assert isinstance(low, ImageFile.ImageFile)
        _keep_premultiplied(low)
        for index, tile in enumerate(low.tile):
            args: Any = tile.args
            args = swap_order(args) if isinstance(args, str) else (swap_order(args[0]), *args[1:])
            low.tile[index] = tile._replace(args=args)
        return (np.asarray(high, dtype=np.uint16) << 8 | np.asarray(low))[..., :3]
