"""Sampling the training images by their difficulty."""

import math
from typing import Any

import numpy as np
import torch
import torch.distributed
from lightning import Callback, Trainer
from torch import Tensor

from vgg_lab.data.batch import Batch
from vgg_lab.training.classifier import Classifier
from vgg_lab.utils.errors import UserError


class HardImages(Callback):
    """Makes each epoch sample hard images twice, instead of easy ones.

    An image's difficulty is the probability of its most likely wrong class, normalised over that
    class and the true one, when the model last trained on it.
    """

    def __init__(self) -> None:
        self._epoch = 0
        self._difficulties = torch.empty(0)  # as of the start of this epoch
        self.state = torch.empty(0)  # as this rank has observed them in this epoch, or -1
        self._has_observed = self._is_distributed = False

    def on_train_start(self, trainer: Trainer, pl_module: Classifier) -> None:
        image_count = len(pl_module.datamodule.get_split("train"))
        if len(self._difficulties) != image_count:  # a new run, or one whose files have changed
            self._difficulties, self.state = torch.ones(image_count), -torch.ones(image_count)
        self.state = self.state.to(pl_module.device)
        self._is_distributed = trainer.world_size > 1
        pl_module.datamodule.sampling_weights = self._get_sampling_weights
        pl_module.step_observers["hard_images"] = self

    def _get_sampling_weights(self, epoch: int) -> np.ndarray:
        if epoch != self._epoch:
            observed = self.state.cpu()
            self._difficulties, self._epoch = (
                observed.where(observed >= 0, self._difficulties),
                epoch,
            )
            self.state.fill_(-1)
        return self._difficulties.double().clamp(min=0.05).numpy()  # so that none has weight 0

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if not self._has_observed:
            raise UserError("repeat_hard_images needs Classifier's own training_step.")

    def update(self, logits: Tensor, batch: Batch) -> None:
        self._has_observed = True
        labels = batch.labels[:, None]
        margins = logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -math.inf).amax(1)
        difficulty = (-margins).sigmoid().nan_to_num(1)
        if batch.mix_lambda is not None:  # Ignore an image that is the minor part of a mix.
            difficulty = difficulty.where(batch.mix_lambda >= 0.5, -1)
        if batch.loss_weight:  # A maximum is the same in any order.
            self.state.scatter_reduce_(0, batch.indices, difficulty, "amax")

    def _reduce_state(self, *args: Any) -> None:
        if self._is_distributed:
            torch.distributed.all_reduce(self.state, torch.distributed.ReduceOp.MAX)

    def _disable_reduction(self, *args: Any) -> None:
        """Avoid collectives, because a rank that has failed saves its checkpoint alone."""
        self._is_distributed = False

    on_validation_start = on_train_epoch_end = _reduce_state  # type: ignore[assignment]
    on_exception = on_train_end = _disable_reduction  # type: ignore[assignment]

    def state_dict(self) -> dict[str, Tensor | int]:
        self._reduce_state()
        return {
            "epoch": self._epoch,
            "known": self._difficulties,
            "observed": self.state.cpu().clone(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._epoch, self._difficulties = state_dict["epoch"], state_dict["known"]
        self.state = state_dict["observed"]
