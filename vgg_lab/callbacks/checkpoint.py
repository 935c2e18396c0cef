"""Saving checkpoints: after each epoch, every few minutes, and before a stop."""

import math
import time
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint

from vgg_lab.data.reading import UnreadableImageError
from vgg_lab.runs.directory import RunDirectory
from vgg_lab.runs.metrics import compute_monitored_score, parse_objective
from vgg_lab.training.classifier import Classifier
from vgg_lab.training.diagnostics import describe_divergence
from vgg_lab.training.loop_state import align_loops, dump_local_checkpoint
from vgg_lab.training.stop_monitor import StopMonitor
from vgg_lab.utils.errors import (
    Interrupted,
    TimeLimitError,
    TrainingDivergedError,
    UserError,
    format_command,
    format_names,
)


class RunCheckpoint(Checkpoint):
    """Writes last.ckpt and best.ckpt. On a signal or at `max_seconds`, it saves and then raises.

    Args:
        run_directory: The output directory.
        minutes: The interval between saves within an epoch.
        select: Whether best.ckpt holds the "best" epoch or the "last". Without validation images
            it holds the last.
        max_seconds: The limit on the training time, over all resumed segments.
    """

    def __init__(
        self, run_directory: RunDirectory, minutes: float, select: str, max_seconds: float | None
    ) -> None:
        self.run_directory, self.minutes, self.select = run_directory, minutes, select
        self.max_seconds = max_seconds or math.inf
        self.best: dict[str, Any] = {}  # its "step", and its monitored metric as "score"
        self.val_fingerprint: str | None = None
        self._previous_seconds = 0.0
        self._start_time = self._save_time = time.monotonic()
        self._is_validated = False  # whether the current weights have a validation result
        self._step = self._saved_step = 0

    @property
    def train_seconds(self) -> float:
        """The wall time of fitting, over all resumed segments of the run."""
        return self._previous_seconds + time.monotonic() - self._start_time

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("best", "train_seconds", "val_fingerprint")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self._previous_seconds = state_dict["best"], state_dict["train_seconds"]

    def setup(self, trainer: Trainer, pl_module: Classifier, stage: str) -> None:
        self._start_time = time.monotonic()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: Classifier, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["position"] = divmod(pl_module.schedule_step, pl_module.steps_per_epoch)
        checkpoint["stopped_under"] = self._get_limits(trainer) if trainer.should_stop else None

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: Classifier, checkpoint: dict[str, Any]
    ) -> None:
        pl_module.datamodule.step_offset = align_loops(checkpoint, trainer)
        # A run that stopped early stays stopped, unless the user has changed its length.
        trainer.should_stop = checkpoint.get("stopped_under") == self._get_limits(trainer)

    def _get_limits(self, trainer: Trainer) -> list[Any]:
        is_unbounded = trainer.max_epochs == trainer.max_steps == -1
        return [trainer.max_epochs, trainer.max_steps, self.max_seconds if is_unbounded else None]

    def on_train_start(self, trainer: Trainer, pl_module: Classifier) -> None:
        self._step = self._saved_step = trainer.global_step
        self._save_time = time.monotonic()
        self._stop_monitor = StopMonitor(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: Classifier) -> None:
        self._stop_monitor.close()
        if signal_number := self._stop_monitor.poll()[0]:
            raise Interrupted(signal_number)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Classifier, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        has_stepped, self._step = trainer.global_step > self._step, trainer.global_step
        # An epoch's last step is saved after its validation, which a resumed run would skip.
        is_last = batch_idx + 1 == trainer.num_training_batches or trainer.should_stop
        is_last = is_last or self._step >= pl_module.total_steps
        if has_stepped and not is_last and self._step >= self._stop_monitor.next_poll_step:
            self._save_or_stop(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: Classifier) -> None:
        if not trainer.sanity_checking:
            self._is_validated, metrics = True, pl_module.compute_metrics("val")
            name = parse_objective(pl_module.objective or "loss")[0]
            if name not in (*metrics, *pl_module.task.metric_names):
                raise UserError(
                    f"objective={pl_module.objective}, but nothing logged val/{name}. "
                    f"These were logged: {format_names([k for k in metrics if k != 'count'], 20)}."
                )
            if not (trainer.is_last_batch or trainer.should_stop):  # as val_check_interval allows
                self._save(trainer, pl_module, self._update_best(trainer, pl_module))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Classifier) -> None:
        self._save_or_stop(trainer, pl_module, is_epoch_end=True)

    def on_exception(
        self, trainer: Trainer, pl_module: Classifier, exception: BaseException
    ) -> None:
        """Save if reading or validating failed, because no optimizer step is then in progress.

        All ranks have the same state, so the one that failed saves alone.
        """
        if (
            isinstance(exception, Exception)
            and (trainer.validating or isinstance(exception, UnreadableImageError))
            and trainer.state.fn == "fit"
            and self._step > self._saved_step
            and _is_finite(pl_module)
        ):
            checkpoint = dump_local_checkpoint(trainer) | {"unvalidated": trainer.validating}
            trainer.strategy.checkpoint_io.save_checkpoint(
                checkpoint, self.run_directory.last_checkpoint
            )

    def _save_or_stop(
        self, trainer: Trainer, module: Classifier, is_epoch_end: bool = False
    ) -> None:
        signal_number, is_save_due, is_timed_out = self._stop_monitor.poll(
            time.monotonic() - self._save_time >= 60 * self.minutes,
            self.train_seconds >= self.max_seconds,
        )
        if is_timed_out and math.isinf(module.total_steps):  # max_time is this run's only length.
            trainer.should_stop = True
            if not is_epoch_end:
                return
        is_timed_out = is_timed_out and not trainer.should_stop
        if is_epoch_end or signal_number or is_save_due or is_timed_out:
            self._save(trainer, module, is_epoch_end and self._update_best(trainer, module))
        if signal_number:
            raise Interrupted(signal_number)
        if is_timed_out:
            overrides = f"resume={self.run_directory.path}", "trainer.max_time=null"
            raise TimeLimitError(
                f"trainer.max_time ran out at step {trainer.global_step} of {module.total_steps}. "
                "The run is saved, but not finished.\n"
                f"To continue: {format_command('train', *overrides)}"
            )

    def _update_best(self, trainer: Trainer, module: Classifier) -> bool:
        """Record the current weights as the best if they are, and return whether they are."""
        score, best_score = None, self.best.get("score") if self.select == "best" else None
        if self._is_validated:
            score = compute_monitored_score(module.compute_metrics("val"), module.objective)
        self._is_validated = False
        if best_score is not None and (score is None or not score > best_score):
            return False
        self.best = {"step": trainer.global_step, "score": score}
        return True

    def _save(self, trainer: Trainer, module: Classifier, is_best: bool) -> None:
        if not trainer.strategy.reduce_boolean_decision(_is_finite(module)):
            raise TrainingDivergedError(
                describe_divergence(module, "its weights or outputs are no longer finite")
            )
        best = self.run_directory.best_checkpoint if is_best else None
        trainer.save_checkpoint(
            self.run_directory.last_checkpoint, weights_only=False, storage_options=best
        )
        self._save_time, self._saved_step = time.monotonic(), trainer.global_step
        if trainer.is_global_zero:
            seconds = round(self.train_seconds, 2)
            self.run_directory.update_result(step=trainer.global_step, train_seconds=seconds)


def _is_finite(module: Classifier) -> bool:
    total = torch.stack([tensor.sum().float() for tensor in module.net.state_dict().values()]).sum()
    return math.isfinite(total) and math.isfinite(module.latest_metrics.get("val/loss", 0))
