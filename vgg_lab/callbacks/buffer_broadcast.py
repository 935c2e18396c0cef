"""Broadcasting buffers between DDP's ranks only when they are read."""

import torch.distributed
from lightning import Callback, LightningModule, Trainer
from torch.nn.parallel import DistributedDataParallel

from vgg_lab.training.cuda_graphs.python_state import is_user_code


class DeferredBufferBroadcast(Callback):
    """Saves the collective with which DDP broadcasts rank 0's buffers before each step.

    Training never reads batch norm's running statistics, so a broadcast before validation gives
    the same results. If a user's module has buffers, DDP keeps its default.
    """

    def __init__(self) -> None:
        self._is_deferred = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        owners = [part for part in pl_module.modules() if list(part.buffers(recurse=False))]
        model = trainer.strategy.model
        if isinstance(model, DistributedDataParallel) and not any(map(is_user_code, owners)):
            model.broadcast_buffers, self._is_deferred = False, True

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for buffer in pl_module.buffers() if self._is_deferred else ():
            torch.distributed.broadcast(buffer, 0)
