"""The running loss and accuracy of training."""

import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor

from vgg_lab.data.batch import Batch


class TrainingMetrics:
    """Sums in one tensor that is never reallocated, so that a CUDA graph can update it.

    torchmetrics replaces a metric's tensors at each reset.
    """

    def __init__(self, device: torch.device, has_accuracy: bool = True) -> None:
        self._has_accuracy = has_accuracy
        self.state = torch.zeros(4, device=device)
        self._loss_sum, self._loss_count, self._correct_count, self._image_count = self.state
        self._pending_loss_count = 0

    def update(self, logits: Tensor, batch: Batch) -> None:
        if not self._has_accuracy:
            return
        labels = batch.labels
        if batch.partner_labels is not None and batch.mix_lambda is not None:
            labels = labels.where(batch.mix_lambda >= 0.5, batch.partner_labels)  # the larger part
        self._correct_count += (logits.argmax(1) == labels).sum()
        self._image_count += len(labels)

    def add_loss(self, loss: Tensor, factor: float) -> None:
        self._loss_sum.add_(loss.detach().reshape(()), alpha=factor)
        self._pending_loss_count += 1

    def compute_and_reset(self, strategy: Strategy) -> dict[str, float]:
        """Return the means since the last call, over all ranks."""
        self._loss_count.fill_(self._pending_loss_count)
        sums = strategy.reduce(self.state, reduce_op="sum").tolist()
        self.state.zero_()
        self._pending_loss_count = 0
        pairs = {"train/loss": sums[:2], "train/top1": sums[2:]}
        return {name: total / count for name, (total, count) in pairs.items() if count}
