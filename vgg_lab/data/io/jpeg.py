"""Stopping the JPEG decoder after the last row that a crop needs."""

import io
import math
from typing import Any

_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_MARGIN = 4  # rows, for rounding and because colours are interpolated from the next ones


def skip_lower_rows(image: Any, fraction: float) -> None:
    """Make an opened JPEG decode only the top `fraction` of its rows. The others stay black.

    Pillow cannot stop early, so the decoder gets a copy whose header states a smaller height.
    """
    if fraction > 0.95:
        return
    image.fp.seek(0)
    data, offset = bytearray(image.fp.read()), 2
    if not data.endswith(b"\xff\xd9"):  # it may be truncated, which only a full decode detects
        return
    while data[offset] == 0xFF and data[offset + 1] not in _FRAME_MARKERS:
        if data[offset + 1] in (0xFF, 0x00, 0x01) or 0xD0 <= data[offset + 1] <= 0xDA:
            return  # padding, or a marker without a length: leave such a file to Pillow
        offset += 2 + int.from_bytes(data[offset + 2 : offset + 4])
    if data[offset] != 0xFF:
        return
    height = int.from_bytes(data[offset + 5 : offset + 7])
    scale = image.decoderconfig[0] if image.decoderconfig else 1  # as `draft` chose it
    row_count = scale * (math.ceil(fraction * image.height) + _MARGIN)
    if row_count < height:
        data[offset + 5 : offset + 7] = row_count.to_bytes(2)
        image.tile = [image.tile[0]._replace(extents=(0, 0, image.width, row_count // scale))]
        image.fp.close()
        image.fp = io.BytesIO(data)
