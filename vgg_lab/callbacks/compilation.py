"""Compiling the model when a run is long enough to repay the compilation."""

import logging

from lightning import Callback, Trainer

from vgg_lab.models.cost import compute_model_costs
from vgg_lab.training.classifier import Classifier
from vgg_lab.utils.hardware import is_discrete

log = logging.getLogger(__name__)

# By data sheet, a current GPU needs several minutes for this, and compiling takes about one.
MIN_FLOP_PER_DEVICE = 5e16


class CompileLongRuns(Callback):
    """Implements `compile=auto`. The whole run's length counts, so a resumed run decides alike."""

    def on_train_start(self, trainer: Trainer, pl_module: Classifier) -> None:
        image_count = pl_module.total_steps * pl_module.datamodule.batch_size / trainer.world_size
        flop = 6 * compute_model_costs(pl_module.net)["multiply_adds"] * image_count
        is_cached = "train" in pl_module.datamodule.cached_features  # Then most layers do not run.
        if is_discrete(pl_module.device.type) and flop >= MIN_FLOP_PER_DEVICE and not is_cached:
            log.info("Compiling the model (compile=auto), which delays the first steps.")
            pl_module.compile_model()
