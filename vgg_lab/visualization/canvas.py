"""Colors, text layout and PNG output, shared by all figures."""

import contextlib
import functools
import importlib.util
from pathlib import Path

from PIL import Image, ImageFont, PngImagePlugin

from vgg_lab.utils.files import open_atomically

TEXT_COLOR, GREEN, RED = "#222222", "#1a7f37", "#cf222e"
CREATOR = "vgg-lab"
_CREATOR_TAGS = {".pdf": f"/Creator ({CREATOR})", ".svg": f"<dc:title>{CREATOR}</dc:title>"}


@functools.cache
def load_font(size: int = 12) -> ImageFont.FreeTypeFont:
    """Load DejaVu Sans, which covers accents, from matplotlib's files without importing it."""
    package = importlib.util.find_spec("matplotlib")
    assert package and package.origin
    file = Path(package.origin).parent / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf"
    return ImageFont.truetype(file, size, layout_engine=ImageFont.Layout.BASIC)


def truncate_text(text: str, width: float, size: int = 12, keep_end: bool = False) -> str:
    """Shorten `text` to one line of `width` pixels. `keep_end` truncates the start instead."""
    step = -1 if keep_end else 1
    text = " ".join(text.encode(errors="replace").decode().split())[::step][: int(width) // 3]
    if load_font(size).getlength(text[::step]) <= width:
        return text[::step]
    while text and load_font(size).getlength((text + "…")[::step]) > width:
        text = text[:-1]
    return (text + "…")[::step]


def save_png(image: Image.Image, path: Path) -> Path:
    """Write `image` with the creator tag that `can_write_figure` checks."""
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", CREATOR)
    with open_atomically(path) as file:
        image.save(file, "PNG", compress_level=2, pnginfo=metadata)
    return path


def can_write_figure(path: Path) -> bool:
    """Return whether `path` does not exist, or is a figure that vgg-lab wrote."""
    if path.suffix in _CREATOR_TAGS and path.is_file():
        return _CREATOR_TAGS[path.suffix].encode() in path.read_bytes()
    with contextlib.suppress(OSError), Image.open(path) as image:
        return image.info.get("Software") == CREATOR
    return not path.exists()
