"""The architecture diagram: a block's height shows the spatial size, its width the channels."""

import math
from collections.abc import Iterable
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from PIL import Image

from vgg_lab.models.spec import Layer
from vgg_lab.visualization.figures import render_figure

_LAYER_STYLES = {
    "conv": ("convolution", "#4c78a8"),
    "whiten": ("whitening", "#9d755d"),
    "block": ("your own block", "#eeca3b"),
    "lrn": ("response normalisation", "#b279a2"),
    "pool": ("max-pool", "#e45756"),
    **dict.fromkeys(("avg", "max", "multiscale"), ("global pool", "#f58518")),
    "concat": ("joined with the last stage's input", "#72b7b2"),
    "linear": ("fully connected", "#54a24b"),
}


def draw_architecture(layers: Iterable[Layer], title: str) -> Image.Image:
    layers = [layer for layer in layers if layer.kind in _LAYER_STYLES]
    figure = Figure((min(max(7, 0.5 * len(layers)), 100), 4.6), dpi=100)
    axes = figure.add_axes((0.01, 0.08, 0.98, 0.84))
    max_size = max(max(layer.spatial_size, default=1) for layer in layers)
    for index, layer in enumerate(layers):
        height = math.sqrt(max(layer.spatial_size, default=1) / max_size)
        width = min(0.9, 0.08 + 0.8 * math.sqrt(layer.channels / 1024))
        color = _LAYER_STYLES[layer.kind][1]
        axes.add_patch(Rectangle((index - width / 2, -height / 2), width, height, color=color))
        shape, offset = "x".join(map(str, layer.shape)), height / 2 + 0.03
        for text, y, align in ((layer.name, -offset, "top"), (shape, offset, "bottom")):
            axes.text(index, y, text, rotation=90, ha="center", va=align, size=9)
    axes.set(xlim=(-0.7, len(layers) - 0.3), ylim=(-0.9, 1), title=title)
    axes.axis("off")
    legend = dict(_LAYER_STYLES[layer.kind] for layer in layers)
    patches = [Patch(color=color, label=label) for label, color in legend.items()]
    style: dict[str, Any] = {"frameon": False, "fontsize": 8, "columnspacing": 1, "handlelength": 1}
    figure.legend(handles=patches, loc="lower center", ncols=len(patches), **style)
    return render_figure(figure)
