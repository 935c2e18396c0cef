"""Stopping a run that cannot succeed, and logging each layer's gradient and dead units."""

import math
from typing import Any

from lightning import Callback, Trainer

from vgg_lab.data.batch import Batch
from vgg_lab.training.classifier import Classifier
from vgg_lab.training.diagnostics import (
    ActivationStatistics,
    describe_divergence,
    describe_stall,
    measure_activations,
    read_gradient_norms,
)
from vgg_lab.utils.errors import TrainingDivergedError, TrainingStalledError

DEFAULT_PATIENCE = 300  # steps
PROBE_INTERVAL = 50  # steps; a probe costs about a tenth of one
MIN_OUTPUT_SPREAD = 1e-3  # logits that differ less than this between images carry no information


class HealthCheck(Callback):
    """Stops on a NaN loss, or after `patience` steps at chance without improvement.

    Low accuracy never stops a run, because it stays near chance for long on 1,000 classes.
    """

    def __init__(self, patience: int | None = DEFAULT_PATIENCE) -> None:
        self.patience = patience
        self._gradients: dict[str, float] = {}
        self._collapse: tuple[int, float] | None = None  # since which step, and with what spread
        self._best_loss, self._improved_step = math.inf, 0

    def on_train_start(self, trainer: Trainer, pl_module: Classifier) -> None:
        self._step = self._improved_step = trainer.global_step

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: Classifier, optimizer: Any
    ) -> None:
        if _is_probed(trainer.global_step + 1):
            self._gradients = read_gradient_norms(pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Classifier, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not math.isfinite(loss := pl_module.latest_metrics.get("train/loss", 0)):
            raise TrainingDivergedError(describe_divergence(pl_module, f"the loss is {loss}"))
        has_stepped, self._step = trainer.global_step > self._step, trainer.global_step
        if not (has_stepped and _is_probed(self._step)):
            return
        # A replayed optimizer step calls no hook.
        gradients, self._gradients = self._gradients or read_gradient_norms(pl_module), {}
        batch = Batch.from_tuple(batch)
        statistics = measure_activations(pl_module.net, batch)
        pl_module.record(
            {f"layer_gradient_norm/{name}": norm for name, norm in gradients.items()}
            | {
                f"layer_dead_units/{name}": fraction
                for name, fraction in statistics.dead_fractions.items()
            }
        )
        steps = self._count_collapsed_steps(statistics) or self._count_chance_steps(pl_module)
        if steps := trainer.strategy.broadcast(steps):
            raise TrainingStalledError(describe_stall(pl_module, statistics, gradients, steps))

    def _count_collapsed_steps(self, statistics: ActivationStatistics) -> int:
        """Return the steps for which the output has been constant, or 0 within the limit."""
        spread = statistics.output_spread
        if self.patience is None or not spread < MIN_OUTPUT_SPREAD:  # NaN with a single image
            self._collapse = None
            return 0
        # A deep model with small weights starts like this, but then its spread keeps doubling.
        if self._collapse is None or spread > 2 * self._collapse[1] + 1e-12:
            self._collapse = (self._step, spread)
        steps = self._step - self._collapse[0]
        # A layer whose units are all dead gets no gradient.
        has_dead_layer = 1.0 in statistics.dead_fractions.values() and steps >= PROBE_INTERVAL
        return steps if steps >= self.patience or has_dead_layer else 0

    def _count_chance_steps(self, module: Classifier) -> int:
        """Return the steps for which the loss has been at chance, or 0 in the limit."""
        classes, loss = len(module.net.class_names), module.latest_metrics.get("train/loss", 0)
        if self.patience is None or not (chance_loss := module.task.get_chance_loss()):
            return 0
        # Accuracy counts too, because a box loss or a teacher can keep the loss above ln(classes).
        is_accurate = module.latest_metrics.get("train/top1", 0) > 2 / (classes + 1)
        if is_accurate or loss < 0.995 * chance_loss or loss < 0.999 * self._best_loss:
            self._best_loss, self._improved_step = loss or math.inf, self._step
        steps = self._step - self._improved_step
        return steps if steps >= max(4 * self.patience, module.steps_per_epoch) else 0


def _is_probed(step: int) -> bool:
    return step == 1 or step % PROBE_INTERVAL == 0
