"""Rendering and saving matplotlib figures."""

import warnings
from pathlib import Path

import matplotlib
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from vgg_lab.utils.files import open_atomically
from vgg_lab.visualization.canvas import CREATOR, save_png


def render_figure(figure: Figure) -> Image.Image:
    with warnings.catch_warnings(action="ignore"):  # missing glyphs
        pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    return Image.frombuffer("RGBA", size, pixels).convert("RGB")


def save_figure(figure: Figure, path: Path) -> Path:
    """Write a figure as PNG, PDF or SVG, with the tag that `can_write_figure` checks."""
    if path.suffix == ".png":
        return save_png(render_figure(figure), path)
    with (
        open_atomically(path) as file,
        warnings.catch_warnings(action="ignore"),
        matplotlib.rc_context({"pdf.fonttype": 42}),  # Publishers reject the default, Type 3.
    ):
        figure.savefig(file, format=path.suffix[1:], metadata={"Creator": CREATOR})
    return path
