"""The tables and figures of a scored split."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from vgg_lab.data.split import Split
from vgg_lab.evaluation.result import (
    CALIBRATION_BINS,
    EvaluationResult,
    compute_confidence_interval,
    compute_effective_count,
)
from vgg_lab.runs.metrics import list_custom_metrics
from vgg_lab.visualization.canvas import GREEN, RED, truncate_text
from vgg_lab.visualization.confusion_matrix import draw_confusion_matrix
from vgg_lab.visualization.image_grid import draw_box, draw_image_grid, make_thumbnail
from vgg_lab.visualization.reliability import draw_reliability_diagram

BOX_COLUMNS = ("left", "top", "right", "bottom")
MAX_EXAMPLES = 24
_CELL = 224
_SECONDARY_FORMATS = {
    "macro_f1": "macro F1 {:.2%}",
    "balanced_accuracy": "balanced accuracy {:.2%}",
    "roc_auc": "ROC AUC {:.4f}",
    "calibration_error": "calibration error {:.3f}",
}


def compute_intervals(result: EvaluationResult, split: Split) -> dict[str, Any]:
    """Return a 95% interval for each accuracy. A group's images do not count as independent."""
    ids = result.indices if split.cluster_ids is None else split.cluster_ids[result.indices]
    intervals: dict[str, Any] = {
        f"{key}_ci95": compute_confidence_interval(
            float(correct.mean()), compute_effective_count(correct, ids)
        )
        for key, correct in (("top1", result.is_correct), ("top5", result.in_top5))
    }
    if (group_count := len(np.unique(ids))) < len(ids):
        intervals["group_count"] = group_count
    return intervals


def compute_group_metrics(result: EvaluationResult, split: Split) -> dict[str, Any]:
    """Return the intervals if the split has groups, and the unseen groups' score if it differs."""
    intervals = compute_intervals(result, split)
    if split.shares_group is not None and (shared := split.shares_group[result.indices]).any():
        unseen = result.take(~shared)
        metrics = (
            {"count": 0}
            if shared.all()
            else unseen.compute_metrics() | compute_intervals(unseen, split)
        )
        return intervals | {"unseen_groups": metrics}
    return intervals if "group_count" in intervals else {}


def describe_metrics(metrics: Mapping[str, Any]) -> str:
    """Format metrics as one line."""
    formats = {
        "top1": "top-1 {:.2%}",
        "top5": "top-5 {:.2%}",
        "balanced_accuracy": "balanced accuracy {:.2%}",
        "map": "mAP {:.2%}",
        "mae": "MAE {:.4g}",
        "rmse": "RMSE {:.4g}",
        "r2": "R² {:.3f}",
        "localization_error": "localisation error {:.2%}",
        "mean_iou": "mean IoU {:.3f}",
        "loss": "loss {:.4f}",
        **{
            key: key.replace("{", "{{").replace("}", "}}") + " {:.4g}"
            for key in list_custom_metrics(metrics)
        },
        "count": "{:,} images",
    }
    parts = {
        key: template.format(metrics[key]) for key, template in formats.items() if key in metrics
    }
    for key in parts:
        if interval := metrics.get(f"{key}_ci95"):
            parts[key] += " (95% interval {:.1%} to {:.1%})".format(*interval)
    if "group_count" in metrics:
        parts["count"] += f" in {metrics['group_count']:,} groups"
    return ", ".join(parts.values())


def describe_headline(metrics: Mapping[str, Any], hidden: Sequence[str] = ()) -> list[str]:
    """Return a line of metrics, and one for the unseen groups if some groups were seen."""

    def describe(values: Mapping[str, Any]) -> str:
        return describe_metrics({key: values[key] for key in values if key not in hidden})

    lines = [describe(metrics)]
    if unseen := metrics.get("unseen_groups"):
        score = describe(unseen) if unseen["count"] else "none, so this score may be too high"
        lines.append(f"unseen groups: {score}")
    return lines


def describe_split(
    metrics: Mapping[str, Any],
    result: EvaluationResult,
    class_names: Sequence[str],
    indent: int = 0,
) -> str:
    """Format a split's metrics, with each class's recall or the lowest ten."""

    counts = np.unique(result.labels, return_counts=True)[1]
    is_imbalanced = counts.max() >= 1.5 * counts.min()  # Then top-1 alone would mislead.
    hidden = ["top5"] * (len(class_names) <= 5) + ["balanced_accuracy"] * (not is_imbalanced)
    lines = describe_headline(metrics, hidden)
    if len(class_names) > 1:
        rows = sorted(compute_class_rows(result, class_names)[1:], key=lambda row: row[2])
        recalls = ", ".join(f"{name} {recall:.0%}" for name, _, recall, _ in rows[:10])
        lines += [
            ", ".join(
                template.format(metrics[k])
                for k, template in _SECONDARY_FORMATS.items()
                if k in metrics and not (k == "balanced_accuracy" and is_imbalanced)
            ),
            f"{'recall' if len(rows) <= 10 else 'lowest recall'}: {recalls}",
        ]
    return ("\n" + " " * indent).join(lines)


def compute_class_rows(result: EvaluationResult, class_names: Sequence[str]) -> list[list[Any]]:
    """Return a header, then the count, recall and precision of each class that has images."""
    count = functools.partial(np.bincount, minlength=len(class_names))
    labels, predictions = result.labels, result.top_classes[:, 0]
    true_counts, predicted_counts, correct_counts = (
        count(labels),
        count(predictions),
        count(labels[labels == predictions]),
    )
    return [["class", "count", "recall", "precision"]] + [
        [
            name,
            int(true_counts[label]),
            correct_counts[label] / true_counts[label],
            correct_counts[label] / predicted_counts[label] if predicted_counts[label] else None,
        ]
        for label, name in enumerate(class_names)
        if true_counts[label]
    ]


def build_tables(result: EvaluationResult, split: Split) -> dict[str, Iterable[list[Any]]]:
    """Return the per-image, per-class and confusion tables, by file name."""
    return {
        "predictions": _iterate_prediction_rows(result, split),
        "per_class": compute_class_rows(result, split.class_names),
        "confusion": _iterate_confusion_rows(result, split.class_names),
    }


def draw_figures(result: EvaluationResult, split: Split) -> dict[str, Image.Image]:
    """Draw the confusion matrix, the reliability diagram, the worst errors and any boxes."""
    predictions, images = result.top_classes[:, 0], {}
    if len(split.class_names) > 1:
        images["confusion"] = draw_confusion_matrix(result.labels, predictions, split.class_names)
        confidence = result.probabilities[:, 0]
        images["reliability"] = draw_reliability_diagram(
            confidence, result.is_correct, CALIBRATION_BINS
        )
    error_rows = np.flatnonzero(~result.is_correct)
    if len(error_rows):
        images["mistakes"] = _draw_predictions(
            result, split, error_rows[np.argsort(-result.losses[error_rows])]
        )
    if result.boxes.size:
        images["boxes"] = _draw_predictions(result, split, np.arange(len(predictions)))
    return images


def _iterate_prediction_rows(result: EvaluationResult, split: Split) -> Iterator[list[object]]:
    names = split.class_names
    box_columns = [f"{edge}_fraction" for edge in BOX_COLUMNS][: result.boxes.shape[1]]
    yield ["path", "label", "probability", "true_label", "loss", *box_columns]
    for row, index in enumerate(result.indices):
        yield [
            split.images.get_path(index),
            names[result.top_classes[row, 0]],
            f"{result.probabilities[row, 0]:.6f}",
            names[result.labels[row]],
            f"{abs(result.losses[row]):.6f}",
            *result.boxes[row].round(4),
        ]


def _iterate_confusion_rows(
    result: EvaluationResult, names: Sequence[str]
) -> Iterator[list[object]]:
    present_labels = np.union1d(result.labels, result.top_classes[:, 0])
    yield ["true \\ predicted", *(names[label] for label in present_labels)]
    for label in present_labels:
        counts = np.bincount(result.top_classes[result.labels == label, 0], minlength=len(names))
        yield [names[label], *counts[present_labels].tolist()]


def read_example(split: Split, index: int, caption: Sequence[str]) -> tuple[Image.Image, list[str]]:
    """Return an image's thumbnail, and the lines of its path followed by `caption`."""
    image = make_thumbnail(split.images.read(index, lambda *size: _CELL / max(size)), _CELL)
    directory, name = os.path.split(split.images.get_path(index))
    parts = os.path.join(directory, ""), name
    return image, [*(truncate_text(part, _CELL, keep_end=True) for part in parts), *caption]


def draw_examples(
    split: Split,
    indices: np.ndarray,
    captions: Sequence[Sequence[str]],
    boxes: np.ndarray | None = None,
) -> Image.Image:
    """Draw images with their paths above their `captions`, and with true and predicted `boxes`."""
    examples = [read_example(split, *pair) for pair in zip(indices, captions, strict=True)]
    images, lines = zip(*examples, strict=True)
    if split.boxes is not None and boxes is not None and boxes.size:
        for image, index, box in zip(images, indices, boxes, strict=True):
            for corners in split.boxes.corners[split.boxes.get_rows(index)]:
                draw_box(image, corners, GREEN)
            draw_box(image, box, RED)
    return draw_image_grid(images, lines, columns=6, cell=_CELL)


def _draw_predictions(result: EvaluationResult, split: Split, rows: np.ndarray) -> Image.Image:
    names, shown = split.class_names, result.take(rows[:MAX_EXAMPLES])
    captions = [
        [f"true: {names[label]}", f"predicted: {names[top[0]]} ({probabilities[0]:.0%})"]
        for label, top, probabilities in zip(
            shown.labels, shown.top_classes, shown.probabilities, strict=True
        )
    ]
    return draw_examples(split, shown.indices, captions, shown.boxes)
