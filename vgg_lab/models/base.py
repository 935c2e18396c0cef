"""The base class of all models."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vgg_lab.backends.cpu.winograd import is_eager
from vgg_lab.models.layers import Normalize
from vgg_lab.models.novelty import NoveltyDetector
from vgg_lab.models.preprocessing import Preprocessing
from vgg_lab.utils.errors import UserError

INPUT_MARGIN = 0.6  # colour shifts and adversarial noise leave [0, 1] a little, which is valid
CALLS_BETWEEN_CHECKS = 500  # on an accelerator, where each check makes the host wait
_HEAD_TENSORS = ("logit_offsets", "output_scale", "output_shift")
_HEAD_VALUES = ("task_name", "temperature", "thresholds", "positive_class")


class ImageModel(nn.Module):
    """A classifier that takes float RGB in [0, 1], NCHW, and normalises it inside.

    Args:
        preprocessing: The input size, and the mean and deviation to normalise by.
        class_names: The classes, in the order of the logits.
    """

    task_name = "multiclass"
    # Set by `load_model`, `build_model` and `Classifier`, because this package cannot import it.
    predict_function: Callable[..., Any]
    temperature = 1.0  # divides the logits, so that their softmax is calibrated
    # Added to the logits after balance_classes=true. Labels are chosen without them.
    logit_offsets: Tensor | None
    # For multilabel and regression, outputs = last layer * output_scale + output_shift.
    output_scale: Tensor | None
    output_shift: Tensor | None
    thresholds: list[float] | None = None  # the probability from which each class is predicted
    positive_class = 1  # of two, the index of the class that a single threshold refers to
    novelty: NoveltyDetector | None = None
    trained_on: dict[str, Any] | None = None  # as `ImageDataModule.describe` gave it
    has_default_preprocessing = False  # from `build_model`, until training determines it

    def __init__(self, preprocessing: Preprocessing, class_names: Sequence[str]) -> None:
        super().__init__()
        self.preprocessing = preprocessing
        self.class_names = list(class_names)
        self.normalize = Normalize(list(preprocessing.mean), list(preprocessing.std))
        for name in _HEAD_TENSORS:
            self.register_buffer(name, None, persistent=False)
        self._call_count = 0

    def predict(self, images: Any, protocol: str = "center", scales: Any = None) -> Any:
        """Label images as the predict command does, on the device that the model is on.

        Args:
            images: A file's path, a PIL image, an array (H, W, C) or a tensor (C, H, W); or a
                directory, a glob, a batch, or a list of any of these.
            protocol: Which views of each image to average, as in `protocol=`.
            scales: The lengths of the short side to try, as in `scales=`.

        Returns:
            A `Prediction` for one image, and otherwise a list of them.
        """
        return self.predict_function(self, images, protocol, scales)

    def record_external_loader(self) -> None:
        """Update `preprocessing` for training on a user's DataLoader, whose transforms are unknown.

        Test protocols then do not mirror, and a new model is given whole images.
        """
        self.preprocessing = replace(self.preprocessing, trained_with_flip=False)
        if self.has_default_preprocessing:
            size, self.has_default_preprocessing = self.preprocessing.short_side, False
            self.preprocessing = replace(self.preprocessing, resize=size, resize_mode="stretch")

    def apply_calibration(self, logits: Tensor) -> Tensor:
        """Map the last layer's outputs to calibrated logits, or to values in their own units."""
        logits = logits if self.temperature == 1 else logits.float() / self.temperature
        if self.output_scale is not None and self.output_shift is not None:
            logits = logits.float() * self.output_scale + self.output_shift
        return logits if self.logit_offsets is None else logits + self.logit_offsets

    def reset_calibration(self) -> None:
        """Discard what was fitted to the current weights."""
        self.temperature, self.logit_offsets, self.thresholds, self.novelty = 1.0, None, None, None

    def get_last_layer_name(self) -> str:
        """Return the name of the module that scores the classes."""
        raise NotImplementedError

    @contextlib.contextmanager
    def capture_last_features(self) -> Iterator[list[Tensor]]:
        """Yield a list that collects the last layer's input in each forward pass."""
        features: list[Tensor] = []
        last_layer = self.get_submodule(self.get_last_layer_name())
        with last_layer.register_forward_pre_hook(lambda _, inputs: features.extend(inputs[:1])):
            yield features

    def check_unchanged(self) -> None:
        """Reject layers that were swapped or edited, which a checkpoint would not record."""

    def check_input(self, images: Tensor) -> None:
        """Reject images that are already normalised, or that go up to 255."""
        if not (is_eager() and isinstance(images, Tensor) and images.is_floating_point()):
            return
        is_due = images.is_cpu or self._call_count % CALLS_BETWEEN_CHECKS == 0
        if is_due and images.numel() and not images.is_meta:
            low, high = torch.stack([images.detach().amin(), images.detach().amax()]).tolist()
            if low < -INPUT_MARGIN or high > 1 + INPUT_MARGIN:
                raise UserError(
                    f"This model takes images with values in [0, 1], but the input ranges from "
                    f"{low:.3g} to {high:.3g}. It normalises its input itself, so remove any "
                    "Normalize transform, and divide values that go up to 255 by 255."
                )
        self._call_count += 1


def describe_head(model: ImageModel) -> dict[str, Any]:
    """Return, as plain data, what turns the last layer's outputs into predictions."""
    tensors = {name: getattr(model, name) for name in _HEAD_TENSORS}
    lists = {name: None if value is None else value.tolist() for name, value in tensors.items()}
    return lists | {name: getattr(model, name) for name in _HEAD_VALUES}


def restore_head(model: Any, description: Mapping[str, Any]) -> None:
    """Set the attributes that `describe_head` returned."""
    for name in (*_HEAD_TENSORS, *_HEAD_VALUES):
        is_tensor = name in _HEAD_TENSORS and description[name] is not None
        setattr(model, name, torch.tensor(description[name]) if is_tensor else description[name])


def get_decision_offsets(model: Any) -> Tensor | None:
    """Return what is subtracted from a classifier's log-probabilities before they are ranked."""
    return model.logit_offsets if model.thresholds is None else torch.tensor(model.thresholds).log()
