"""An exponential moving average of the weights."""

from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor

from vgg_lab.training.classifier import Classifier


class EMAWeightAveraging(Callback):
    """Validates, saves and ends with the average, while training continues with the raw weights.

    Lightning's callback of this name has no warm-up, so that a short run would end on little more
    than its initial weights, and it waits for the GPU at every step. Checkpoints have the same
    layout as with that callback.

    Args:
        decay: The factor on the average in each step. In step n it is at most (1 + n) / (10 + n).
    """

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self._live: list[Tensor] = []
        self._average: list[Tensor] = []
        self._saved: dict[str, Tensor] = {}
        self._is_swapped = False

    def on_train_start(self, trainer: Trainer, pl_module: Classifier) -> None:
        state = {
            name: tensor
            for name, tensor in pl_module.state_dict(keep_vars=True).items()
            if tensor.is_floating_point() and not name.endswith("_mask")
        }
        unique = {id(tensor): (name, tensor) for name, tensor in state.items()}.values()
        self._live = [tensor for _, tensor in unique]
        self._average = [
            torch.empty_like(tensor).copy_(self._saved.get(name, tensor).detach())
            for name, tensor in unique
        ]
        self._saved, self._step = {}, trainer.global_step

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if trainer.global_step > self._step:
            decay = min(self.decay, (1 + self._step) / (10 + self._step))
            torch._foreach_lerp_(self._average, self._live, 1 - decay)
            self._step = trainer.global_step

    @torch.no_grad()
    def _swap(self, *args: Any) -> None:
        if self._live:
            raw = [tensor.clone() for tensor in self._live]
            torch._foreach_copy_(self._live, self._average)
            self._average, self._is_swapped = raw, not self._is_swapped

    on_validation_start = on_validation_end = _swap  # type: ignore[assignment]

    def on_train_end(self, trainer: Trainer, pl_module: Classifier) -> None:
        self._swap()
        self._live, self._average, self._is_swapped = [], [], False

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: Classifier, checkpoint: dict[str, Any]
    ) -> None:
        counterparts = dict(zip(map(id, self._live), self._average, strict=True))
        live = pl_module.state_dict(keep_vars=True)
        states = [
            {name: counterparts.get(id(tensor), tensor).detach() for name, tensor in live.items()},
            pl_module.state_dict(),
        ]
        average, raw = reversed(states) if self._is_swapped else states
        checkpoint.update(state_dict=average, current_model_state=raw)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: Classifier, checkpoint: dict[str, Any]
    ) -> None:
        self._saved = checkpoint["state_dict"]
        pl_module.load_state_dict(checkpoint.get("current_model_state", self._saved))
