"""Classification with one label for each image."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from vgg_lab.config.train import DEFAULT_LABEL_SMOOTHING
from vgg_lab.data.batch import Batch
from vgg_lab.data.split import Split
from vgg_lab.evaluation import reporting
from vgg_lab.evaluation.calibration import fit_temperature, fit_temperature_and_offsets
from vgg_lab.evaluation.predictor import BatchPrediction, PreparedImage
from vgg_lab.evaluation.protocols import POSTERIOR_AVERAGING
from vgg_lab.evaluation.result import TOP_K, EvaluationResult, build_result_columns, rank_classes
from vgg_lab.models.base import get_decision_offsets
from vgg_lab.tasks.base import Loss, Task
from vgg_lab.tasks.operating_points import draw_operating_curves
from vgg_lab.tasks.predictions import Prediction
from vgg_lab.utils.errors import UserError


class MulticlassTask(Task[EvaluationResult]):
    name = "multiclass"
    metric_names: ClassVar[tuple[str, ...]] = (
        *("top1", "top5", "loss", "macro_f1", "balanced_accuracy", "roc_auc"),
        "calibration_error",
    )
    averaging = POSTERIOR_AVERAGING

    @property
    def is_binary(self) -> bool:
        return len(self.class_names) == 2 and self.name == "multiclass"

    def build_loss(self, label_smoothing: float | None) -> nn.Module:
        smoothing = DEFAULT_LABEL_SMOOTHING if label_smoothing is None else label_smoothing
        return nn.CrossEntropyLoss(reduction="none", label_smoothing=smoothing)

    def prepare_model(self, train: Split) -> None:
        counts = train.count_by_class()
        self.model.positive_class = int(len(counts) != 2 or counts[1] <= counts[0])

    def get_chance_loss(self) -> float:
        return math.log(len(self.class_names))

    def apply_loss(
        self, loss: Loss, logits: Tensor, batch: Batch, weights: Tensor | None
    ) -> Tensor:
        targets, class_count = batch.labels, logits.shape[1]
        if batch.partner_labels is not None and batch.mix_lambda is not None:
            partner, own = (
                to_soft_targets(t, class_count) for t in (batch.partner_labels, targets)
            )
            targets = partner.lerp(own, batch.mix_lambda[:, None])
        losses = loss(logits, targets)
        if losses.ndim > 1:
            raise UserError("The loss must return one value for each image, or their mean.")
        if weights is None:
            return losses
        if losses.shape != batch.labels.shape:
            raise UserError("balance_classes needs a loss that gives one value for each image.")
        return losses * (to_soft_targets(targets, class_count) * weights).sum(1)

    def soften(self, outputs: Tensor, temperature: float) -> Tensor:
        return (outputs / temperature).log_softmax(1)

    def compute_divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        return functional.kl_div(student, teacher, reduction="none", log_target=True).sum(1)

    def calibrate(self, outputs: Tensor, labels: Tensor, log_priors: Tensor | None) -> None:
        if log_priors is None:
            self.model.temperature = fit_temperature(outputs, labels)
        else:
            calibration = fit_temperature_and_offsets(outputs, labels, log_priors)
            self.model.temperature, self.model.logit_offsets = calibration

    def get_offsets(self) -> Tensor | None:
        """Return the mean of the models' decision offsets."""
        offsets = [x for x in map(get_decision_offsets, self.models) if x is not None]
        if len(self.models) == 1 or not offsets:
            return offsets[0] if offsets else None
        return torch.stack([offset.cpu() for offset in offsets]).sum(0) / len(self.models)

    def build_columns(self, scores: Tensor, labels: Tensor, boxes: Tensor | None) -> list[Tensor]:
        self._class_count = scores.shape[1]  # A bare module has no class names.
        return build_result_columns(scores, labels, boxes, self.get_offsets())

    def build_result(self, indices: np.ndarray, rows: np.ndarray) -> EvaluationResult:
        return EvaluationResult.from_rows(indices, rows, self._class_count)

    def compute_metrics(self, result: EvaluationResult, split: Split | None) -> dict[str, Any]:
        return result.compute_metrics()

    def compute_details(
        self, result: EvaluationResult, split: Split, with_intervals: bool
    ) -> dict[str, Any]:
        details = reporting.compute_intervals(result, split) if with_intervals else {}
        details |= reporting.compute_group_metrics(result, split)
        if self.is_binary and self.model.thresholds:
            header, *rows = reporting.compute_class_rows(result, self.class_names)
            details["per_class"] = {
                name: dict(zip(header[1:], row, strict=True)) for name, *row in rows
            }
        return details

    def describe_result(self, metrics: Mapping[str, Any], result: EvaluationResult) -> list[str]:
        lines = reporting.describe_split(metrics, result, self.class_names).split("\n")
        if classes := metrics.get("per_class"):
            precisions = (f"{name} {row['precision'] or 0:.0%}" for name, row in classes.items())
            lines.append(f"precision: {', '.join(precisions)}")
        return lines

    def build_tables(
        self, result: EvaluationResult, split: Split
    ) -> dict[str, Iterable[list[Any]]]:
        return reporting.build_tables(result, split)

    def draw_figures(self, result: EvaluationResult, split: Split) -> dict[str, Image.Image]:
        figures = reporting.draw_figures(result, split)
        return figures | draw_operating_curves(self, result) if self.is_binary else figures

    def get_threshold_classes(self, key: str) -> list[int]:
        return [self.model.positive_class] if self.is_binary else super().get_threshold_classes(key)

    def get_class_scores(
        self, result: EvaluationResult, index: int
    ) -> tuple[np.ndarray, np.ndarray]:
        return result.compute_log_odds() * (2 * index - 1), (result.labels == index).astype(float)

    def get_threshold(self, index: int) -> float:
        return 0.5 if (offsets := self.get_offsets()) is None else float(offsets.softmax(0)[index])

    def set_thresholds(self, thresholds: Mapping[int, float]) -> None:
        ((index, threshold),) = thresholds.items()
        for model in self.models:
            model.thresholds = [max(1 - threshold, 1e-30)] * 2
            model.thresholds[index], model.positive_class = threshold, index

    def get_threshold_criterion(self, is_balanced: bool) -> str | None:
        return "balanced_accuracy" if is_balanced and self.is_binary else None

    def get_prediction_columns(self) -> list[str]:
        ranks = range(2, min(TOP_K, len(self.class_names)) + 1)
        titles = ["label", "probability"]
        return [*titles, *(f"{title}_{rank}" for rank in ranks for title in titles)]

    def build_predictions(
        self, batch: BatchPrediction, images: Sequence[PreparedImage], paths: Sequence[str]
    ) -> list[Any]:
        top_classes = rank_classes(batch.scores, TOP_K, self.get_offsets())
        probabilities = batch.scores.gather(1, top_classes).exp().tolist()
        predictions = []
        for path, labels, values in zip(paths, top_classes.tolist(), probabilities, strict=True):
            top = list(zip((self.class_names[label] for label in labels), values, strict=True))
            predictions.append(Prediction(path, *top[0], top))
        return predictions

    def describe_output(self, outputs: Tensor, index: int | None) -> tuple[int, str]:
        if index is None:
            index = int(rank_classes(outputs[None], 1, self.get_offsets()))
        return index, f"{self.class_names[index]}: {outputs.softmax(0)[index]:.1%}"

    def measure_agreement(self, expected: Tensor, actual: Tensor) -> Tensor:
        labels = [
            rank_classes(logits, 1, self.get_offsets())[:, 0] for logits in (expected, actual)
        ]
        return (labels[0] == labels[1]).float()

    def get_onnx_head(self) -> tuple[list[str], dict[str, Any], list[str]]:
        offsets = self.get_offsets()
        nodes = [
            "row = Squeeze(logits, axis_0)",
            "probabilities = Softmax(row)",
            "decision_scores = Sub(row, offsets)",
            "label_index = ArgMax<keepdims=0>(decision_scores)",
            "label = Gather(class_names, label_index)",
        ]
        constants = {"offsets": np.float32(0) if offsets is None else offsets.numpy()}
        return nodes, constants, ["label", "probabilities"]


def to_soft_targets(targets: Tensor, class_count: int) -> Tensor:
    """Return rows of probabilities, whether `targets` are class indices or such rows already."""
    return targets if targets.ndim == 2 else functional.one_hot(targets, class_count).float()
