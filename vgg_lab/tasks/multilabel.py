"""Classification with any number of labels for each image."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from vgg_lab.data.split import Split
from vgg_lab.evaluation.calibration import minimize_temperature
from vgg_lab.evaluation.predictor import BatchPrediction, PreparedImage
from vgg_lab.evaluation.vector_result import ColumnMetrics, VectorResult, compute_label_metrics
from vgg_lab.tasks.operating_points import draw_operating_curves
from vgg_lab.tasks.predictions import VectorPrediction
from vgg_lab.tasks.vector import VectorTask
from vgg_lab.utils.errors import format_names


class MultilabelTask(VectorTask):
    name = "multilabel"
    metric_names = ("map", "macro_precision", "macro_recall", "macro_f1", "loss")
    mean_names: ClassVar = {
        "average_precision": "map",
        **{name: f"macro_{name}" for name in ("precision", "recall", "f1")},
    }

    def build_loss(self, label_smoothing: float | None) -> nn.Module:
        return nn.BCEWithLogitsLoss(reduction="none")

    def prepare_model(self, train: Split) -> None:
        """Shift each logit by its label's prior, which the head would take many steps to learn."""
        if self.model.output_shift is None:
            targets = train.get_targets()
            priors = ((targets == 1).sum(0) + 0.5) / (np.isfinite(targets).sum(0) + 1)
            self.model.output_shift = torch.from_numpy(priors).logit().float()
            self.model.output_scale = torch.ones(len(priors))

    def get_chance_loss(self) -> float:
        if (shift := self.model.output_shift) is None:
            return math.log(2)
        return float(functional.binary_cross_entropy_with_logits(shift, shift.sigmoid()))

    def prepare_loss_inputs(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Cut the gradient of masked labels, so that any loss ignores them."""
        is_masked = targets.isnan()
        return outputs.masked_fill(is_masked, -30), targets.masked_fill(is_masked, 0)

    def soften(self, outputs: Tensor, temperature: float) -> Tensor:
        return outputs / temperature

    def compute_divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        cross_entropy, entropy = (
            functional.binary_cross_entropy_with_logits(logits, teacher.sigmoid(), reduction="none")
            for logits in (student, teacher)
        )
        return (cross_entropy - entropy).mean(1)

    def calibrate(self, outputs: Tensor, labels: Tensor, log_priors: Tensor | None) -> None:
        shift, is_known = self.model.output_shift, ~labels.isnan()
        # As in Platt's scaling, so that a model without errors on a few images is not certain.
        targets = (labels[is_known].double() * len(labels) + 0.5) / (len(labels) + 1)

        def compute_loss(temperature: float) -> Tensor:
            logits = ((outputs - shift) / temperature + shift)[is_known].double()
            return functional.binary_cross_entropy_with_logits(logits, targets)

        if is_known.any():
            self.model.temperature = minimize_temperature(compute_loss)

    def compute_column_metrics(self, result: VectorResult) -> list[ColumnMetrics]:
        columns = result.outputs.T, result.targets.T, self._get_min_logits().tolist()
        return [compute_label_metrics(*column) for column in zip(*columns, strict=True)]

    def describe_result(self, metrics: Mapping[str, Any], result: VectorResult) -> list[str]:
        lines, classes = super().describe_result(metrics, result), metrics["per_class"]
        if scored := {name: row for name, row in classes.items() if row["count"]}:
            means = (
                f"{key} {metrics[f'macro_{key.lower()}']:.2%}"
                for key in ("precision", "recall", "F1")
            )
            lowest = sorted(scored, key=lambda name: scored[name]["f1"])[:10]
            scores = ", ".join(f"{name} {scored[name]['f1']:.0%}" for name in lowest)
            lines += [f"macro {', '.join(means)}", f"{'lowest ' * (len(scored) > 10)}F1: {scores}"]
        if absent := [name for name in classes if name not in scored]:
            lines.append(f"without positive images, so not in the means: {format_names(absent)}")
        return lines

    def draw_figures(self, result: VectorResult, split: Split) -> dict[str, Image.Image]:
        return super().draw_figures(result, split) | draw_operating_curves(self, result)

    def get_threshold_classes(self, key: str) -> list[int]:
        return list(range(len(self.class_names)))

    def get_class_scores(self, result: VectorResult, index: int) -> tuple[np.ndarray, np.ndarray]:
        return result.outputs[:, index], result.targets[:, index]

    def get_threshold(self, index: int) -> float:
        return float(np.mean([m.thresholds[index] if m.thresholds else 0.5 for m in self.models]))

    def set_thresholds(self, thresholds: Mapping[int, float]) -> None:
        values = [thresholds.get(i, self.get_threshold(i)) for i in range(len(self.class_names))]
        for model in self.models:
            model.thresholds = values

    def get_threshold_criterion(self, is_balanced: bool) -> str:
        return "f1"

    def get_prediction_columns(self) -> list[str]:
        return ["labels", *(f"probability_{name}" for name in self.class_names)]

    def build_predictions(
        self, batch: BatchPrediction, images: Sequence[PreparedImage], paths: Sequence[str]
    ) -> list[Any]:
        logits, names = batch.scores.cpu().double(), self.class_names
        rows = paths, logits.sigmoid().tolist(), (logits >= self._get_min_logits()).numpy()
        return [
            VectorPrediction(
                path,
                dict(zip(names, values, strict=True)),
                [names[i] for i in np.flatnonzero(mask)],
            )
            for path, values, mask in zip(*rows, strict=True)
        ]

    def describe_output(self, outputs: Tensor, index: int | None) -> tuple[int, str]:
        index = int(outputs.argmax()) if index is None else index
        return index, f"{self.class_names[index]}: {outputs[index].sigmoid():.1%}"

    def measure_agreement(self, expected: Tensor, actual: Tensor) -> Tensor:
        """Return the Jaccard index of the two sets of labels."""
        first, second = (logits >= self._get_min_logits() for logits in (expected, actual))
        return ((first & second).sum(1) / (first | second).sum(1)).nan_to_num(1)

    def get_onnx_head(self) -> tuple[list[str], dict[str, Any], list[str]]:
        nodes = [
            "row = Squeeze(logits, axis_0)",
            "probabilities = Sigmoid(row)",
            "is_present = GreaterOrEqual(row, min_logits)",
            "labels = Compress(class_names, is_present)",
        ]
        return (
            nodes,
            {"min_logits": self._get_min_logits().float().numpy()},
            ["labels", "probabilities"],
        )

    def _get_min_logits(self) -> Tensor:
        default = [0.5] * len(self.class_names)
        thresholds = [model.thresholds or default for model in self.models]
        return torch.tensor(thresholds, dtype=torch.float64).mean(0).logit()
