"""Converting decoded pixels of any bit depth and colour space to 8-bit sRGB."""

import contextlib
import functools
import io

import numpy as np
from PIL import Image, ImageCms

WHITE_LEVELS = (2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_MIN_OPAQUE_FRACTION = 0.2  # of the pixels that are not fully transparent


def infer_white_level(values: np.ndarray) -> int:
    """Return the lowest of `WHITE_LEVELS` that bounds `values`, ignoring a few hot pixels."""
    if not (values % 257).any() and values.any():
        return WHITE_LEVELS[-1]  # 8-bit values that were scaled to 16 bits, however dark
    peak = np.quantile(values, 0.999, method="higher")
    return next((level for level in WHITE_LEVELS if peak <= level), WHITE_LEVELS[-1])


def to_eight_bits(values: np.ndarray, white_level: int) -> Image.Image:
    """Scale an array of grey or RGB values so that `white_level` becomes 255."""
    if not values.min() >= 0 or (values > white_level).mean() > 0.25:
        raise ValueError(
            f"its values range from {values.min()} to {values.max()}, "
            f"but black is 0 and the white level is {white_level}"
        )
    scaled = values.astype(np.float32).clip(max=white_level) * (255 / white_level)
    return Image.fromarray(scaled.round().astype(np.uint8))


def is_alpha_band(band: Image.Image) -> bool:
    """Return whether a TIFF's extra band is opacity. GIS tools tag near-infrared as alpha too.

    What is visible in a real alpha band is largely opaque, but a measurement rarely saturates.
    """
    counts = band.histogram()
    return counts[255] > _MIN_OPAQUE_FRACTION * sum(counts[1:])


def needs_conversion(image: Image.Image) -> bool:
    """Return whether an RGB or grey image has a colour profile that `to_rgb` would apply."""
    profile = image.info.get("icc_profile")
    return bool(profile and _build_srgb_transform(profile, image.mode))


def to_rgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Composite transparent pixels over white, and convert from the colour `profile` if any."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("RGB")
    if profile and (transform := _build_srgb_transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@functools.lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    # Viewers also ignore a profile that is corrupt, or that does not match the mode.
    with contextlib.suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not ImageCms.getProfileDescription(source).startswith("sRGB IEC"):
            return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None
