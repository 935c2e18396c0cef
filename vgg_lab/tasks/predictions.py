"""What `predict` and `model.predict` return for one image."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Prediction:
    """The prediction of a multiclass or a localization model.

    Args:
        path: The image's file, or its index among the images if it came from none.
        label: The predicted class.
        probability: That class's probability.
        top: The first five classes with their probabilities, the predicted one first.
        unknown: Whether the image is unlike the training images. None if the model cannot tell.
        box: A localization model's left, top, right and bottom, in the image's own pixels.
    """

    path: str
    label: str
    probability: float
    top: list[tuple[str, float]]
    unknown: bool | None = None
    box: list[float] | None = None

    def to_cells(self) -> list[Any]:
        """Return the cells under `Task.get_prediction_columns`."""
        cells = [cell for name, probability in self.top for cell in (name, f"{probability:.6f}")]
        return [*cells[:2], *(self.box or ()), *cells[2:]]

    def describe(self) -> list[str]:
        """Return phrases for the console. The first is the caption of the image."""
        phrases = [f"{probability:.1%} {name}" for name, probability in self.top]
        return [*phrases, f"box {self.box}"] if self.box else phrases


@dataclass
class VectorPrediction:
    """The prediction of a multilabel or a regression model.

    Args:
        path: As in `Prediction`.
        values: Each label's probability, or each target's value in its own unit.
        labels: The labels that reach their thresholds. None for regression.
        unknown: As in `Prediction`.
    """

    path: str
    values: dict[str, float]
    labels: list[str] | None = None
    unknown: bool | None = None
    box = None

    def to_cells(self) -> list[Any]:
        values = [float(f"{value:.7g}") for value in self.values.values()]
        return values if self.labels is None else ["|".join(self.labels), *values]

    def describe(self) -> list[str]:
        if self.labels is None:
            return [", ".join(f"{name} {value:.5g}" for name, value in self.values.items())]
        return [", ".join(f"{self.values[name]:.0%} {name}" for name in self.labels) or "no label"]
