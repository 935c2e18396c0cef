"""The confusion matrix."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from vgg_lab.visualization.canvas import TEXT_COLOR, load_font, truncate_text

MAX_CLASSES = 25
_GRID_SIZE, _MAX_NAME_WIDTH, _TITLE_HEIGHT = 400, 130, 26  # pixels
_RGB_RANGES = (247, 8), (250, 69), (255, 148)  # from an empty cell to a full one


def draw_confusion_matrix(
    labels: np.ndarray, predictions: np.ndarray, class_names: Sequence[str]
) -> Image.Image:
    """Draw the counts of the `MAX_CLASSES` most confused classes, with row-normalized colors."""
    is_error = labels != predictions
    error_classes = np.concatenate([labels[is_error], predictions[is_error]])
    error_counts = np.bincount(error_classes, minlength=len(class_names))
    classes = np.sort(np.argsort(-error_counts, kind="stable")[:MAX_CLASSES])
    cell = max(40, _GRID_SIZE // len(classes))
    names = [truncate_text(class_names[label], _MAX_NAME_WIDTH) for label in classes.tolist()]
    name_width = round(max(map(load_font().getlength, names))) + 12
    is_horizontal = name_width <= cell  # Otherwise the column labels are rotated.
    left, top = _TITLE_HEIGHT + name_width, _TITLE_HEIGHT + (20 if is_horizontal else name_width)
    extent = cell * len(classes)
    image = Image.new("RGB", (left + extent + 8, top + extent + 8), "white")
    draw, count_font = ImageDraw.Draw(image), load_font(7 + cell // 10)
    title = "predicted class"
    if len(classes) < len(class_names):
        title += f" (the {len(classes)} most confused of {len(class_names)})"
    draw.text((left + extent / 2, _TITLE_HEIGHT / 2), title, TEXT_COLOR, load_font(14), "mm")
    _draw_vertical_text(image, "true class", (_TITLE_HEIGHT // 2, top + extent // 2 + 34), 14)
    for row, (label, name) in enumerate(zip(classes, names, strict=True)):
        center = row * cell + cell // 2
        draw.text((left - 6, top + center), name, TEXT_COLOR, load_font(), "rm")
        if is_horizontal:
            draw.text((left + center, top - 10), name, TEXT_COLOR, load_font(), "mm")
        else:
            _draw_vertical_text(image, name, (left + center, top - 6), 12)
        counts = np.bincount(predictions[labels == label], minlength=len(class_names))
        for column, count in enumerate(counts[classes]):
            intensity = (count / max(int(counts.sum()), 1)) ** 0.5
            color = tuple(round(light + (dark - light) * intensity) for light, dark in _RGB_RANGES)
            x, y = left + column * cell, top + row * cell
            draw.rectangle((x, y, x + cell - 2, y + cell - 2), color)
            if count:
                fill = "white" if intensity > 0.6 else TEXT_COLOR
                draw.text((x + cell / 2, y + cell / 2), str(count), fill, count_font, "mm")
    return image


def _draw_vertical_text(image: Image.Image, text: str, start: tuple[int, int], size: int) -> None:
    strip = Image.new("RGB", (round(load_font(size).getlength(text)) + 1, size + 6), "white")
    ImageDraw.Draw(strip).text((0, strip.height / 2), text, TEXT_COLOR, load_font(size), "lm")
    strip = strip.rotate(90, expand=True)
    image.paste(strip, (start[0] - strip.width // 2, start[1] - strip.height))
