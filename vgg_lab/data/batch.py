"""The request that a sampler yields, and the batch that a loader returns for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vgg_lab.utils.hardware import is_discrete


class BatchIndices(NamedTuple):
    """One device's part of a batch.

    Args:
        indices: The images' indices in their split.
        epoch: The epoch whose augmentation to apply. None selects the evaluation transform.
        loss_weight: This part's size relative to an equal part of the global batch. It is 0 for a
            padding batch, which only keeps the ranks synchronized.
        is_repeat: Which of the images are sampled for the second time in this epoch.
    """

    indices: np.ndarray
    epoch: int | None = None
    loss_weight: float = 1.0
    is_repeat: np.ndarray | None = None


@dataclass
class Batch:
    """Unpacks as `images, labels`."""

    images: Tensor  # floats in [0, 1], NCHW; or the output of the layer `after`
    labels: Tensor  # class indices; or (N, outputs) for multilabel and regression
    indices: Tensor
    loss_weight: float = 1.0
    boxes: Tensor | None = None  # corners, as fractions of the crop
    partner_labels: Tensor | None = None  # of the images that were mixed in
    mix_lambda: Tensor | None = None  # the fraction of each mixed image that `labels` describes
    after: str | None = None

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.images, self.labels))

    def __getitem__(self, index: int) -> Tensor:
        return tuple(self)[index]

    def pin_memory(self) -> "Batch":
        self.images = self.images.pin_memory()
        return self

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        """Move the tensors, in place. Without this method Lightning would copy the object."""
        for name, value in vars(self).items():
            if isinstance(value, Tensor) and value.device != device:
                setattr(self, name, value.to(device, non_blocking=non_blocking))
        return self

    @classmethod
    def from_tuple(cls, batch: "Batch | Sequence[Tensor]") -> "Batch":
        """Accept the (images, labels) of any other DataLoader too."""
        if isinstance(batch, Batch):
            return batch
        return cls(batch[0], batch[1], batch[1].new_zeros(len(batch[1]), dtype=torch.long))


def copy_to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy to `device` without blocking the host."""
    tensor = torch.as_tensor(values)
    if is_discrete(device.type) and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
