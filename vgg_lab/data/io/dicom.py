"""Reading DICOM files through pydicom, which is the `dicom` extra."""

import warnings
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from vgg_lab.utils.errors import import_extra

SUFFIXES = (".dcm", ".dicom")
_CT_RANGE = (-1024, 3071)  # Hounsfield units


def is_dicom(file: Path | BinaryIO) -> bool:
    """Return whether a file has the DICOM signature, which follows a preamble of 128 bytes."""
    if isinstance(file, Path):
        with file.open("rb") as stream:
            return is_dicom(stream)
    file.seek(128)
    signature = file.read(4)
    file.seek(0)
    return signature == b"DICM"


def read_header(file: Path | BinaryIO, tags: list[str] | None = None) -> Any:
    """Return a file's pydicom Dataset without its pixels, or with only `tags`."""
    pydicom = import_extra("pydicom", "dicom")
    with warnings.catch_warnings(action="ignore"):  # about values that violate the standard
        return pydicom.dcmread(file, stop_before_pixels=True, specific_tags=tags, force=True)


def decode_dicom(file: Path | BinaryIO, max_pixels: int) -> Image.Image:
    """Return the first frame as a viewer shows it, as 8-bit grey or RGB.

    A 16-bit image that states no range stays 16-bit, so that the data's white level applies.
    """
    header, pixels = read_header(file), import_extra("pydicom.pixels", "dicom")
    if "Rows" not in header or "Columns" not in header:
        raise ValueError("it is not a DICOM image.")
    if header.Rows * header.Columns > max_pixels:
        size = f"{header.Columns}x{header.Rows}"
        raise ValueError(f"{size} is over the limit of {max_pixels:,} pixels")
    values = pixels.pixel_array(file, index=0)  # which converts YBR to RGB
    photometric = header.PhotometricInterpretation
    if photometric == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, header)[..., :3]
        return _rescale(values, 0, 255 if values.max() <= 255 else 65535)
    if values.ndim == 3:
        return _rescale(values, 0, 2**header.BitsStored - 1)
    values, value_range = _apply_lookup_tables(pixels, values, header)
    if value_range is None:
        image = Image.fromarray(values.astype(np.uint16))
        image.info["white_is_zero"] = photometric == "MONOCHROME1"
        return image
    return _rescale(values, *(value_range[::-1] if photometric == "MONOCHROME1" else value_range))


def _apply_lookup_tables(
    pixels: Any, stored: np.ndarray, header: Any
) -> tuple[np.ndarray, tuple[float, float] | None]:
    """Return the values to display, with their range if the header determines it."""
    values = pixels.apply_modality_lut(stored, header)
    if header.get("VOILUTSequence"):
        bit_depth = header.VOILUTSequence[0].LUTDescriptor[2]
        return pixels.apply_voi(values.astype(np.int64), header), (0, 2**bit_depth - 1)
    if header.get("WindowWidth") and header.get("WindowCenter") is not None:
        # pydicom's output range depends on the header, so two extreme values measure it.
        extremes = pixels.apply_windowing(np.array([-1e12, 1e12]), header)
        return pixels.apply_windowing(values, header), (extremes[0], extremes[1])
    if header.get("Modality") == "CT" and "RescaleIntercept" in header:
        return values, _CT_RANGE
    if stored.dtype.kind == "f" or stored.dtype.itemsize > 2 or stored.min() < 0:
        return values, (values.min(), max(values.max(), values.min() + 1e-12))
    if header.BitsStored < 16:
        return stored, (0, 2 ** (header.BitsStored - header.PixelRepresentation) - 1)
    return stored, None


def _rescale(values: np.ndarray, black: float, white: float) -> Image.Image:
    scaled = (values.astype(np.float32) - black) * (255 / (white - black))
    return Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))
