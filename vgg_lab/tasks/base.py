"""The interface between a prediction task and the code that trains, scores and exports it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image
from torch import Tensor, nn

from vgg_lab.data.batch import Batch
from vgg_lab.data.split import Split
from vgg_lab.evaluation.predictor import BatchPrediction, Predictor, PreparedImage
from vgg_lab.evaluation.protocols import Averaging
from vgg_lab.runs.tables import write_csv
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.hardware import Hardware
from vgg_lab.visualization.canvas import save_png

Loss = Callable[[Tensor, Tensor], Tensor]
LabelLoss = Callable[[Tensor, Batch], Tensor]  # from logits to the configured loss on the labels


class Task[ResultT](ABC):
    """What differs between tasks. Callers ask the task instead of testing its type.

    Args:
        models: One model, or an ensemble. Training and calibration concern the first.
    """

    name: ClassVar[str]
    metric_names: ClassVar[tuple[str, ...]]  # the headline metric first
    output_names: ClassVar[tuple[str, ...]] = ("logits",)  # of an exported model
    averaging: ClassVar[Averaging]
    unsupported_keys: ClassVar[tuple[str, ...]] = ()  # of the train command
    supports_novelty: ClassVar[bool] = True  # whether a novelty detector is fitted

    def __init__(self, models: Sequence[Any]) -> None:
        self.models, self.model = models, models[0]

    @property
    def class_names(self) -> list[str]:
        return self.model.class_names

    def reject_unsupported(self, values: Mapping[str, Any]) -> None:
        """Raise UserError if a key in `unsupported_keys` has a true value."""
        for key in filter(values.get, self.unsupported_keys):
            raise UserError(f"{key} has no meaning for task={self.name}. Remove it.")

    # Training

    @abstractmethod
    def build_loss(self, label_smoothing: float | None) -> nn.Module:
        """Return the default loss."""

    @abstractmethod
    def prepare_model(self, train: Split) -> None:
        """Set what the model's head takes from the training labels."""

    @abstractmethod
    def get_chance_loss(self) -> float:
        """Return the default loss of a model that ignores its input."""

    def forward(self, inputs: Tensor, after: str | None) -> Tensor:
        """Return the outputs for images, or for the cached output of the layer `after`."""
        model = self.model
        return model.apply_calibration(model.run(inputs, after)) if after else model(inputs)

    def compute_losses(
        self, outputs: Tensor, batch: Batch, label_loss: LabelLoss
    ) -> tuple[Tensor, Tensor]:
        """Return the logits, and the training loss of each image or their mean."""
        return outputs, label_loss(outputs, batch)

    @abstractmethod
    def apply_loss(
        self, loss: Loss, logits: Tensor, batch: Batch, weights: Tensor | None
    ) -> Tensor:
        """Call `loss` with the batch's possibly mixed targets, and apply class `weights`."""

    @abstractmethod
    def soften(self, outputs: Tensor, temperature: float) -> Tensor:
        """Return the scores that distillation compares, which `averaging` can average."""

    @abstractmethod
    def compute_divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Return each image's distillation loss, from two results of `soften`."""

    @abstractmethod
    def calibrate(self, outputs: Tensor, labels: Tensor, log_priors: Tensor | None) -> None:
        """Fit the model's calibration to its outputs on validation images."""

    # Evaluation

    def decode(self, outputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the calibrated logits or values in the outputs of `forward`, and any boxes."""
        return outputs.float(), None

    @abstractmethod
    def build_columns(self, scores: Tensor, labels: Tensor, boxes: Tensor | None) -> list[Tensor]:
        """Return the matrices that `PredictionAccumulator` gathers for a batch."""

    @abstractmethod
    def build_result(self, indices: np.ndarray, rows: np.ndarray) -> ResultT:
        """Parse the gathered rows."""

    @abstractmethod
    def compute_metrics(self, result: ResultT, split: Split | None) -> dict[str, Any]:
        """Return the scalar metrics by name. `split` is None for a user's DataLoader."""

    @abstractmethod
    def compute_details(
        self, result: ResultT, split: Split, with_intervals: bool
    ) -> dict[str, Any]:
        """Return the other entries of result.json, such as those of groups and of classes."""

    @abstractmethod
    def describe_result(self, metrics: Mapping[str, Any], result: ResultT) -> list[str]:
        """Return lines for the console."""

    @abstractmethod
    def build_tables(self, result: ResultT, split: Split) -> dict[str, Iterable[list[Any]]]:
        """Return CSV tables by name."""

    @abstractmethod
    def draw_figures(self, result: ResultT, split: Split) -> dict[str, Image.Image]:
        """Return figures by name."""

    def write_details(
        self, result: ResultT, split: Split, directory: Path, prefix: str = ""
    ) -> dict[str, Image.Image]:
        """Write the tables and the figures, and return the figures."""
        for name, rows in self.build_tables(result, split).items():
            write_csv(directory / f"{prefix}{name}.csv", rows)
        figures = self.draw_figures(result, split)
        for name, image in figures.items():
            save_png(image, directory / f"{prefix}{name}.png")
        return figures

    # Thresholds

    def get_threshold_classes(self, key: str) -> list[int]:
        """Return the classes that a single value of `key=` refers to, if thresholds apply."""
        raise UserError(
            f"{key}= needs two classes or task=multilabel, but the model has "
            f"task={self.name} with {len(self.class_names)} output(s)."
        )

    def get_class_scores(self, result: ResultT, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each image's log-odds of a class, and whether it has the class."""
        raise NotImplementedError

    def get_threshold(self, index: int) -> float:
        raise NotImplementedError

    def set_thresholds(self, thresholds: Mapping[int, float]) -> None:
        raise NotImplementedError

    def get_threshold_criterion(self, is_balanced: bool) -> str | None:
        """Return what training maximizes on val to choose thresholds, if it chooses any."""
        return None

    # Prediction and export

    def build_predictor(
        self, hardware: Hardware, protocol: str, scales: Any, novelty: bool
    ) -> Predictor:
        """Return a predictor of the models. `Predictor` documents the arguments."""
        return Predictor(self.models, hardware, protocol, scales, novelty, self.averaging)

    @abstractmethod
    def get_prediction_columns(self) -> list[str]:
        """Return the titles in predictions.csv between `path` and `unknown`."""

    @abstractmethod
    def build_predictions(
        self, batch: BatchPrediction, images: Sequence[PreparedImage], paths: Sequence[str]
    ) -> list[Any]:
        """Return each image's prediction, without `unknown`."""

    @abstractmethod
    def describe_output(self, outputs: Tensor, index: int | None) -> tuple[int, str]:
        """Return `index`, or else that of one image's predicted output, and a caption for it."""

    @abstractmethod
    def measure_agreement(self, expected: Tensor, actual: Tensor) -> Tensor:
        """Return, from 0 to 1, how far each image's outputs lead to the same prediction."""

    @abstractmethod
    def get_onnx_head(self) -> tuple[list[str], dict[str, Any], list[str]]:
        """Return ONNX nodes in text form that follow the model, their constants and outputs."""
