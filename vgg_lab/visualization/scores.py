"""ROC and precision-recall curves, and predicted against true values."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from vgg_lab.visualization.figures import render_figure

MAX_CURVES, MAX_PANELS, MAX_POINTS = 10, 12, 5000


def draw_roc_and_pr(curves: Mapping[str, tuple[np.ndarray, np.ndarray, int]]) -> Image.Image:
    """Draw each class's cumulative true and false positives. The index marks its threshold."""
    figure = Figure((10, 4.4), dpi=90)
    figure.subplots_adjust(0.06, 0.12, 0.8, 0.92, 0.2)
    roc, precision_recall = figure.subplots(1, 2)
    for name, (true_positives, false_positives, index) in curves.items():
        recall = true_positives / true_positives[-1]
        precision = true_positives / (true_positives + false_positives)
        fallout = false_positives / false_positives[-1]
        style = {"marker": "o", "markevery": [index], "label": " " + _escape(name[:24])}
        roc.plot(np.append(0, fallout), np.append(0, recall), **style)
        precision = np.append(precision[0], precision)
        precision_recall.plot(np.append(0, recall), precision, drawstyle="steps-pre", **style)
    roc.set(title="ROC", xlabel="false positive rate", ylabel="recall")
    precision_recall.set(title="precision-recall", xlabel="recall", ylabel="precision")
    for axes in (roc, precision_recall):
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        axes.grid(alpha=0.25)
    title = "dot: the threshold"
    precision_recall.legend(loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False, title=title)
    return render_figure(figure)


def draw_predicted_against_true(
    outputs: np.ndarray, targets: np.ndarray, names: Sequence[str]
) -> Image.Image:
    """Draw a scatter plot for each of the first targets."""
    names, rows = names[:MAX_PANELS], slice(None, None, math.ceil(len(targets) / MAX_POINTS))
    column_count = min(len(names), 4)
    row_count = math.ceil(len(names) / column_count)
    figure = Figure((4 * column_count, 4 * row_count), dpi=90, layout="constrained")
    for index, name in enumerate(names):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        axes.scatter(targets[rows, index], outputs[rows, index], s=12, alpha=0.5, linewidths=0)
        axes.axline((targets[0, index],) * 2, slope=1, color="gray", linewidth=1)
        axes.set(title=_escape(name[:40]), xlabel="true", ylabel="predicted")
        axes.grid(alpha=0.25)
    return render_figure(figure)


def _escape(text: str) -> str:
    return text.replace("$", r"\$")
