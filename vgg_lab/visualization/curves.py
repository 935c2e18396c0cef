"""Learning curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, PercentFormatter

Points = Sequence[tuple[float, float]]
_TITLES = {"loss": "loss", "top1": "top-1 accuracy", "map": "mean average precision", "r2": "R²"}
_STYLES: dict[str, Any] = {"train": {"alpha": 0.35}, "val": {"marker": "o", "markersize": 3}}


def plot_learning_curves(lines: Mapping[str, Sequence[Mapping[str, Points]]]) -> Figure:
    """Plot loss and accuracy by epoch: the mean and standard deviation of each label's runs."""
    legend_height = 0.2 * (len(lines) + 2)
    height = 3.6 + legend_height
    figure = Figure((10, height), dpi=90)
    # Fixed margins, because a layout engine would draw everything twice.
    figure.subplots_adjust(0.06, (legend_height + 0.5) / height, 0.98, 1 - 0.35 / height, 0.18)
    handles, names = (
        {},
        {key.partition("/")[2] for runs in lines.values() for run in runs for key in run},
    )
    metrics = "loss", next((name for name in ("top1", "map", "r2") if name in names), "top1")
    for axes, metric in zip(figure.subplots(1, 2), metrics, strict=True):
        for index, (label, runs) in enumerate(lines.items()):
            for split, style in _STYLES.items():
                if curves := [run[key] for run in runs if (key := f"{split}/{metric}") in run]:
                    epochs, mean, std = average_curves(curves)
                    (handles[label],) = axes.plot(epochs, mean, color=f"C{index}", **style)
                    if len(curves) > 1 and split == "val":
                        band = mean - std, mean + std
                        axes.fill_between(epochs, *band, color=f"C{index}", alpha=0.2, linewidth=0)
        axes.set(title=_TITLES[metric], xlabel="epoch", xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5]))
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5]))
        if metric in ("top1", "map"):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.25)
    labels = [" " + label[:140].replace("$", r"\$") for label in handles]
    title = "pale: training, with augmentation; dots: validation"
    if any(len(runs) > 1 for runs in lines.values()):
        title += "; band: ± one standard deviation over runs"
    figure.legend(
        handles.values(), labels, loc="lower center", title=title, frameon=False, fontsize=9
    )
    return figure


def average_curves(runs: Sequence[Points]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the epochs of the shortest run, and the mean and sample standard deviation at each."""
    epochs = np.array([epoch for epoch, _ in min(runs, key=lambda points: points[-1][0])])
    values = np.array([np.interp(epochs, *np.transpose(points)) for points in runs])
    return epochs, values.mean(0), values.std(0, ddof=int(len(runs) > 1))


def plot_accuracy_by_cost(lines: Mapping[str, Points], metric: str) -> Figure:
    """Plot accuracy against multiply-adds."""
    figure = Figure((7, 4.2 + 0.2 * len(lines)), dpi=90, layout="constrained")
    axes = figure.subplots()
    for label, points in lines.items():
        axes.plot(*zip(*points, strict=True), marker="o", label=label[:90].replace("$", r"\$"))
    axes.set(xscale="log", xlabel="multiply-adds for one image", ylabel=_TITLES[metric])
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 3, 5, 7)), major_formatter=EngFormatter())
    axes.xaxis.set_minor_formatter("")
    if metric != "r2":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", frameon=False, fontsize=9)
    return figure
