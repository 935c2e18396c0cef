"""The progress bar, the log line of each epoch, and the throughput metric."""

import logging
import math
import time
from typing import Any

from lightning import Callback, Trainer

from vgg_lab.evaluation.reporting import describe_metrics
from vgg_lab.runs.progress import Progress
from vgg_lab.training.classifier import Classifier

log = logging.getLogger(__name__)


class RunProgress(Callback):
    """Shows one bar for the whole run, so that its remaining time is the run's."""

    def __init__(self) -> None:
        self._progress: Progress | None = None

    def on_train_start(self, trainer: Trainer, pl_module: Classifier) -> None:
        data = pl_module.datamodule
        self._batch_size = min(data.batch_size, len(data.get_split("train")))
        step_count = min(pl_module.total_steps, 2**40)
        epoch_count = math.ceil((step_count + pl_module.step_offset) / pl_module.steps_per_epoch)
        self._epoch_suffix = f"/{epoch_count}" if math.isfinite(pl_module.total_steps) else ""
        self._step = trainer.global_step
        self._interval_start = self._step, time.monotonic()
        total, done = int(step_count) * self._batch_size, self._step * self._batch_size
        self._progress = Progress("Training", total, initial=done, enabled=trainer.is_global_zero)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Classifier) -> None:
        self._interval_start = trainer.global_step, time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Classifier, *args: Any) -> None:
        if trainer.global_step == self._step or self._progress is None:
            return
        self._step = trainer.global_step
        self._progress.title = f"Epoch {trainer.current_epoch + 1}{self._epoch_suffix}"
        loss = pl_module.latest_metrics.get("train/loss")
        self._progress.advance(self._batch_size, "" if loss is None else f"loss {loss:.3f}")
        is_last = trainer.is_last_batch or self._step >= pl_module.total_steps
        if is_last or self._step % pl_module.log_interval == 0:
            (start_step, start_time), now = self._interval_start, time.monotonic()
            image_count = (self._step - start_step) * self._batch_size
            pl_module.record({"train/images_per_second": image_count / (now - start_time)})
            self._interval_start = self._step, now

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Classifier) -> None:
        latest, parts = pl_module.latest_metrics, []
        hidden = ["val/top5", "train/learning_rate", "train/images_per_second"]
        hidden += ["val/balanced_accuracy"] * (pl_module.objective != "balanced_accuracy")
        for split in ("train", "val"):
            keys = [key for key in latest if key.startswith(f"{split}/") and key not in hidden]
            if metrics := {key.partition("/")[2]: latest[key] for key in keys}:
                parts.append(f"{split} {describe_metrics(metrics)}")
        epoch = f"{trainer.current_epoch + 1}{self._epoch_suffix}"
        throughput = latest.get("train/images_per_second", 0)
        log.info("Epoch %s: %s; %.0f images/s", epoch, "; ".join(parts), throughput)

    def on_test_start(self, trainer: Trainer, pl_module: Classifier) -> None:
        image_count = len(pl_module.datamodule.get_split("test"))
        self._progress = Progress("Testing", image_count, enabled=trainer.is_global_zero)

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: Classifier, outputs: Any, batch: Any, *args: Any
    ) -> None:
        if self._progress:
            self._progress.advance(len(batch.labels) * trainer.world_size)

    def teardown(self, trainer: Trainer, pl_module: Classifier, stage: Any) -> None:
        if self._progress:
            self._progress.close()

    on_exception = teardown  # type: ignore[assignment]
