"""Overfitting one batch, to check that a model, loss and optimizer can learn at all."""

import copy

from lightning import Callback, Trainer
from torch import nn

from vgg_lab.data.batch import Batch
from vgg_lab.training.classifier import Classifier


class RepeatFirstBatch(Callback):
    """Replaces every batch with the first, and disables dropout.

    Lightning's `overfit_batches` would still draw new augmentations in each epoch.
    """

    def __init__(self) -> None:
        self._first_batch: Batch | None = None

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Classifier) -> None:
        for module in pl_module.modules():
            if isinstance(module, nn.modules.dropout._DropoutNd):
                module.eval()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Classifier, batch: Batch, batch_idx: int
    ) -> None:
        if self._first_batch is None:
            self._first_batch = copy.deepcopy(batch)
        vars(batch).update(vars(self._first_batch))
