"""A model whose last layer predicts boxes beside the class scores."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from vgg_lab.models.preprocessing import Preprocessing
from vgg_lab.models.spec import Architecture, Layer
from vgg_lab.models.vgg import VGG
from vgg_lab.utils.errors import UserError


class LocalizationModel(VGG):
    """Maps whole images, stretched to the model's size, to logits and the best class's box.

    Boxes are (left, top, right, bottom) as fractions of the image's width and height.
    """

    task_name = "localization"

    def __init__(
        self,
        architecture: Architecture,
        preprocessing: Preprocessing,
        class_names: Sequence[str],
        per_class: bool,
    ) -> None:
        self.per_class, self._box_count = per_class, len(class_names) if per_class else 1
        self._uses_voting = architecture.pool == "flatten" and not architecture.hidden
        super().__init__(
            architecture, preprocessing, class_names, 4 * self._box_count + self._uses_voting
        )

    def _make_layer(self, layer: Layer) -> nn.Module:
        if self._uses_voting and layer is self.last_layer:
            return SpatialVotingHead(self.backbone_end, len(self.class_names), self._box_count)
        return super()._make_layer(layer)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        if tuple(images.shape[2:]) != self.preprocessing.shape:
            shape = "x".join(map(str, self.preprocessing.shape))
            raise UserError(f"This localization model takes whole images resized to {shape}.")
        self.check_input(images)
        logits, boxes = self.decode(self.run(images))
        return logits, convert_to_corners(boxes).clamp(0, 1)

    def decode(self, outputs: Tensor, labels: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Logits, and the box (centre, width, height) of the given or the best class."""
        logits, boxes = outputs[:, : len(self.class_names)], outputs[:, len(self.class_names) :]
        if self.per_class:
            class_indices = logits.argmax(1) if labels is None else labels
            boxes = boxes.gather(
                1, 4 * class_indices[:, None] + torch.arange(4, device=boxes.device)
            )
        # An output of zero is a centred box of half the image, which is a good start.
        return self.apply_calibration(logits), boxes + 0.5


class SpatialVotingHead(nn.Linear):
    """A last layer that is centred on each cell of the map in turn, and merges the outputs.

    One more output weighs each cell. An object then looks the same wherever it is, so a few
    images teach more, and one of a group can win instead of a box between them.
    """

    SHARPNESS = 64  # votes must move much further than boxes, at the same learning rate

    def __init__(self, features: Layer, class_count: int, box_count: int) -> None:
        super().__init__(math.prod(features.shape), class_count + 4 * box_count + 1)
        self.shape, self.class_count, self.box_count = features.shape, class_count, box_count

    def compute_offsets(self, device: torch.device) -> Tensor:
        """Return what each cell adds to each output: its position, to the boxes' centres."""
        ys, xs = (torch.arange(-(n // 2), n // 2 + 1, device=device) / n for n in self.shape[1:])
        positions = torch.stack(torch.meshgrid(xs, ys, indexing="xy")).flatten(1)
        box_offsets = functional.pad(positions, (0, 0, 0, 2)).repeat(self.box_count, 1)
        return functional.pad(box_offsets, (0, 0, self.class_count, 0))

    def forward(self, input: Tensor) -> Tensor:
        features, kernels = input.reshape(-1, *self.shape), self.weight.view(-1, *self.shape)
        outputs = functional.conv2d(
            features, kernels, self.bias, padding=[n // 2 for n in self.shape[1:]]
        )
        outputs = outputs.flatten(2).float()
        votes = (self.SHARPNESS * outputs[:, -1:]).softmax(2)
        merged = ((outputs[:, :-1] + self.compute_offsets(outputs.device)) * votes).sum(2)
        return merged.view(*input.shape[:-1], self.out_features - 1)


def convert_to_corners(boxes: Tensor) -> Tensor:
    """(centre, width, height) as corners, with negative sizes taken as zero."""
    center, half_size = boxes[:, :2], boxes[:, 2:].clamp(min=0) / 2
    return torch.cat([center - half_size, center + half_size], dim=1)
