"""The paper's ways to test a model: which views of an image it sees, and how they are averaged."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vgg_lab.data.batch import copy_to_device
from vgg_lab.data.transforms.resize import DEFAULT_POLICY, ResizePolicy, to_float_batch
from vgg_lab.evaluation.dense import MAX_BATCH_PIXELS, compute_score_map
from vgg_lab.models.preprocessing import Preprocessing, get_eval_preprocessing
from vgg_lab.models.vgg import VGG
from vgg_lab.utils.errors import UserError, require_choice, require_number
from vgg_lab.utils.hardware import is_discrete
from vgg_lab.utils.sizes import (
    Size,
    count_pixels,
    get_shape,
    scale_size,
)

PROTOCOLS = ("center", "six_views", "dense", "multicrop", "both")
MAX_ASPECT_RATIO = 100


class Averaging(NamedTuple):
    """How a task averages outputs over views and models."""

    to_scores: Callable[[Tensor], Tensor]  # from outputs, (N, classes)
    average: Callable[[Tensor, int], Tensor]  # of scores, along a dimension


def average_log_posteriors(log_posteriors: Tensor, dim: int = 0) -> Tensor:
    """Average posteriors without leaving log space, where small ones would become zero."""
    return log_posteriors.logsumexp(dim) - math.log(log_posteriors.shape[dim])


POSTERIOR_AVERAGING = Averaging(functools.partial(torch.log_softmax, dim=1), average_log_posteriors)
OUTPUT_AVERAGING = Averaging(Tensor.float, torch.mean)


@dataclass(frozen=True)
class TestProtocol:
    """A protocol for one crop size. `prepare` runs in loader workers, the rest on the device."""

    name: str
    size: Size
    scales: tuple[int, ...]
    policy: ResizePolicy = DEFAULT_POLICY
    flip: bool = True  # whether each view is also scored mirrored

    @classmethod
    def from_config(
        cls, name: str, scales: int | Sequence[int] | None, preprocessing: Preprocessing
    ) -> "TestProtocol":
        require_choice("protocol", name, PROTOCOLS)
        scales = scales if isinstance(scales, Sequence) else [] if scales is None else [scales]
        for scale in scales:
            require_number("scales", scale, preprocessing.short_side, 4096, integer=True)
        return cls(
            name,
            preprocessing.size,
            tuple(scales) or (preprocessing.resize,),
            ResizePolicy.from_preprocessing(preprocessing),
            preprocessing.trained_with_flip and name != "center",
        )

    def prepare(self, image: Image.Image) -> list[Tensor]:
        """Return a uint8 view for each scale."""
        if self.name in ("center", "six_views"):
            return [self.policy.resize_center(image, self.size, scale) for scale in self.scales]
        if self.policy.mode == "crop" and max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise UserError(f"it is over {MAX_ASPECT_RATIO} times as long as it is wide")
        return [
            self.policy.resize_uncropped(image, scale_size(self.size, scale))
            for scale in self.scales
        ]

    def expand_flips(self, view: Tensor) -> list[Tensor]:
        """Return the view, and its mirror image if the model was trained with flips."""
        return [view, view.flip(1)] if self.flip else [view]

    def compute_scores(
        self, model: Any, views: Sequence[list[Tensor]], device: torch.device, averaging: Averaging
    ) -> Tensor:
        """Return each image's scores, averaged over its prepared views."""
        if self.name in ("dense", "both") and not isinstance(model, VGG):
            raise UserError(
                f"protocol={self.name} needs VGG's named layers, which ONNX files and models that "
                "were not built from a layer list lack. Use protocol=multicrop."
            )

        def score_dense(images: Tensor) -> Tensor:
            return model.apply_calibration(compute_score_map(model, images).float().mean((2, 3)))

        methods = {
            "center": (model, lambda view: [view]),
            "six_views": (
                functools.partial(score_six_views, model, flip=self.flip),
                lambda view: [view],
            ),
            "dense": (score_dense, self.expand_flips),
            "multicrop": (model, self._iterate_crops),
        }
        means = []
        for name in ("dense", "multicrop") if self.name == "both" else (self.name,):
            score, expand = methods[name]
            crops = (crop for scales in views for view in scales for crop in expand(view))
            scores = averaging.to_scores(run_views(score, crops, device))
            means.append(averaging.average(scores.unflatten(0, (len(views), -1)), 1))
        return averaging.average(torch.stack(means), 0)

    def _iterate_crops(self, view: Tensor) -> Iterator[Tensor]:
        height, width = get_shape(self.size)
        # A fitted image of the input's size has one position, not 25 equal ones.
        count = 1 if self.policy.mode != "crop" and set(self.scales) == {min(height, width)} else 5
        tops, lefts = (
            np.linspace(0, margin, count).round().astype(int)
            for margin in (view.shape[0] - height, view.shape[1] - width)
        )
        for top, left in itertools.product(tops, lefts):
            yield from self.expand_flips(view[top : top + height, left : left + width])


def score_six_views(model: Callable[[Tensor], Tensor], images: Tensor, flip: bool = True) -> Tensor:
    """airbench's mean logits: of the crop, its two diagonal shifts and, with `flip`, mirrors."""
    padded = torch.nn.functional.pad(images, (1, 1, 1, 1), "reflect")
    (height, width), logits = images.shape[2:], []
    for start, weight in ((1, 0.5), (0, 0.25), (2, 0.25)):
        view = padded[:, :, start : start + height, start : start + width]
        orientations = (view, view.flip(3)) if flip else (view,)
        logits += [
            weight / len(orientations) * model(oriented).float() for oriented in orientations
        ]
    return torch.stack(logits).sum(0)


def get_eval_transform(model: Any) -> Callable[[Image.Image], Tensor]:
    """Return the function from an image to the one view that `model` is evaluated on."""
    preprocessing = get_eval_preprocessing(model)
    policy = ResizePolicy.from_preprocessing(preprocessing)
    return functools.partial(
        policy.resize_center, size=preprocessing.size, scale=preprocessing.resize
    )


def choose_inference_batch_size(size: Size, device: torch.device) -> int:
    """Return a batch size that saturates the device, but updates the progress bar often."""
    return max(4, MAX_BATCH_PIXELS // max(count_pixels(size), 56**2)) * (
        8 if is_discrete(device.type) else 1
    )


def run_views(
    score: Callable[[Tensor], Tensor], views: Iterator[Tensor], device: torch.device
) -> Tensor:
    """Score uint8 views in order, as many of one shape at a time as the device needs."""
    max_pixel_count = MAX_BATCH_PIXELS * (8 if is_discrete(device.type) else 1)
    results = []
    for shape, group in itertools.groupby(views, key=lambda view: view.shape):
        while batch := list(
            itertools.islice(group, max(1, max_pixel_count // (shape[0] * shape[1])))
        ):
            results.append(
                score(to_float_batch(copy_to_device(torch.stack(batch), device))).float().to(device)
            )
    return torch.cat(results)
