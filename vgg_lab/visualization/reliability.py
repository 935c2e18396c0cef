"""The reliability diagram: accuracy against confidence."""

import numpy as np
from PIL import Image, ImageDraw

from vgg_lab.visualization.canvas import RED, TEXT_COLOR, load_font

_PLOT_SIZE, _LEFT, _TOP = 420, 50, 66


def draw_reliability_diagram(
    confidence: np.ndarray, is_correct: np.ndarray, bins: int
) -> Image.Image:
    """Draw each confidence bin's accuracy as a bar, with its mean confidence and sample count."""
    image = Image.new("RGB", (_LEFT + _PLOT_SIZE + 24, _TOP + _PLOT_SIZE + 44), "white")
    draw, font = ImageDraw.Draw(image), load_font()

    def to_xy(x: float, y: float) -> tuple[float, float]:
        return _LEFT + x * _PLOT_SIZE, _TOP + (1 - y) * _PLOT_SIZE

    for tick in np.linspace(0, 1, 6):
        draw.line([to_xy(0, tick), to_xy(1, tick)], "#dddddd")
        draw.text(to_xy(-0.015, tick), f"{tick:.0%}", TEXT_COLOR, font, "rm")
        draw.text(to_xy(tick, -0.015), f"{tick:.0%}", TEXT_COLOR, font, "mt")
    draw.line([to_xy(0, 0), to_xy(1, 1)], "#999999")
    confidence = np.nan_to_num(confidence)
    bin_indices = (confidence * bins).astype(int).clip(max=bins - 1)
    for index in np.unique(bin_indices):
        in_bin, low, high = bin_indices == index, index / bins + 0.003, (index + 1) / bins - 0.003
        accuracy, mean_confidence = is_correct[in_bin].mean(), confidence[in_bin].mean()
        draw.rectangle([to_xy(low, accuracy), to_xy(high, 0)], "#7fa8d9")
        draw.line([to_xy(low, mean_confidence), to_xy(high, mean_confidence)], RED, 3)
        top = to_xy((low + high) / 2, max(accuracy, mean_confidence) + 0.008)
        draw.text(top, str(in_bin.sum()), TEXT_COLOR, load_font(9), "mb")
    legend = (
        "Bars: the share that is right. Numbers: the images in each bin.\n"
        "Red: the mean probability. A calibrated model's bars end there."
    )
    draw.text((_LEFT, 8), legend, TEXT_COLOR, font)
    draw.text(to_xy(0.5, -0.06), "probability of the predicted class", TEXT_COLOR, font, "mt")
    return image
