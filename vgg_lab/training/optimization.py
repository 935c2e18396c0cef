"""The optimizer hooks of the LightningModule."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from vgg_lab.backends.cuda_graph import supports_graphs
from vgg_lab.data.datamodule import ImageDataModule
from vgg_lab.models.base import ImageModel
from vgg_lab.training import learning_rate
from vgg_lab.training.muon import Muon
from vgg_lab.training.parameter_groups import build_parameter_groups, get_backbone_parameters
from vgg_lab.training.schedules import Linear, Schedule
from vgg_lab.utils.errors import UserError, require_number

_CAPTURABLE_OPTIMIZERS = (Muon, torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


class OptimizedModule(LightningModule):
    """The base class of `Classifier`, which documents these arguments."""

    net: ImageModel

    def __init__(
        self,
        optimizer: Callable[..., Optimizer],
        schedule: Schedule | Callable[..., Any] | None,
        trunk_lr_scale: float,
    ) -> None:
        super().__init__()
        if not callable(optimizer):
            raise UserError(
                "optimizer must be a callable that takes parameter groups, such as "
                "torch.optim.AdamW or functools.partial(torch.optim.SGD, lr=0.01)."
            )
        if not (isinstance(schedule, Schedule | None) or callable(schedule)):
            raise UserError(
                "schedule must be one of vgg_lab.training.schedules, such as Cosine(), or a "
                "callable that takes the optimizer and returns one of torch's schedulers."
            )
        require_number("trunk_lr_scale", trunk_lr_scale, 0)
        self.optimizer_factory, self.backbone_lr_scale = optimizer, trunk_lr_scale
        self.scheduler_factory = schedule if callable(schedule) else None
        self.schedule = schedule if isinstance(schedule, Schedule) else Linear(warmup=0.03)
        self.lr: float | None = None  # overrides the base rate; Lightning's lr_find sets it
        self.current_lr = 0.0
        self.device_learning_rates: learning_rate.DeviceLearningRates | None = None
        self.latest_metrics: dict[str, float] = {}
        self._saved_schedule_length: float | None = None

    @property
    def data(self) -> ImageDataModule | None:
        """The trainer's datamodule, if it is an `ImageDataModule`."""
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, ImageDataModule) else None

    @property
    def datamodule(self) -> ImageDataModule:
        """The same, for code that requires one."""
        if (data := self.data) is None:
            raise UserError("This callback or option requires an ImageDataModule.")
        return data

    @property
    def steps_per_epoch(self) -> int:
        batch_count = min(self.trainer.num_training_batches, 2**62)
        return math.ceil(batch_count / self.trainer.accumulate_grad_batches)

    @property
    def step_offset(self) -> int:
        """Zero, unless the number of training images has changed. See `loop_state`."""
        return self.data.step_offset if self.data else 0

    @property
    def total_steps(self) -> float:
        """The `global_step` at which the run ends, or infinity if that is unknown."""
        trainer, limits = self.trainer, [math.inf]
        trainer.fit_loop.setup_data()
        if trainer.max_steps > 0:
            limits.append(trainer.max_steps)
        if (epochs := trainer.max_epochs or 0) > 0 and math.isfinite(trainer.num_training_batches):
            limits.append(epochs * self.steps_per_epoch - self.step_offset)
        return min(limits)

    @property
    def schedule_step(self) -> int:
        return self.global_step + self.step_offset

    @property
    def schedule_length(self) -> float:
        return self.total_steps + self.step_offset

    def configure_optimizers(self) -> Any:
        fused = inspect.signature(self.optimizer_factory).parameters.get("fused")
        options = {"fused": True} if fused and fused.default is None else {}
        backbone = get_backbone_parameters(self.net)
        groups = build_parameter_groups(self, backbone, self.backbone_lr_scale)
        optimizer = self.optimizer_factory(groups, **options)
        # Under fp16, a fused optimizer would unscale the gradients itself, after the clipping.
        optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
        if isinstance(optimizer, Muon) and isinstance(self.trainer.strategy, DDPStrategy):
            optimizer.partition_across_ranks(self.global_rank, self.trainer.world_size)
        if isinstance(optimizer, Muon) and self.trainer.precision == "bf16-mixed":
            optimizer.dtype = torch.bfloat16
        length = self.schedule_length
        if base_lr := learning_rate.resolve_base_lr(optimizer, length, self.lr):
            for group in (optimizer.defaults, *optimizer.param_groups):
                group["lr"] = base_lr
        if self.scheduler_factory is None:
            return optimizer
        config = learning_rate.build_scheduler_config(self.scheduler_factory, optimizer, length)
        return {"optimizer": optimizer, "lr_scheduler": config}

    def on_train_start(self) -> None:
        length, optimizer = self.schedule_length, self.trainer.optimizers[0]
        if not self.automatic_optimization and self.backbone_lr_scale != 1:
            raise UserError("trunk_lr_scale needs Lightning's automatic optimization.")
        if not (configs := self.trainer.lr_scheduler_configs):
            self.schedule.check_length(length)
        elif self._saved_schedule_length not in (None, length) and not configs[0].reduce_on_plateau:
            step_count = self.schedule_step if configs[0].interval == "step" else self.current_epoch
            assert self.scheduler_factory is not None
            configs[0].scheduler = learning_rate.rebuild_scheduler(
                self.scheduler_factory, optimizer, length, step_count
            )
        self._saved_schedule_length = self.device_learning_rates = None
        is_capturable = type(optimizer) in _CAPTURABLE_OPTIMIZERS and supports_graphs(self.device)
        if is_capturable and all(group["fused"] for group in optimizer.param_groups):
            self.device_learning_rates = learning_rate.DeviceLearningRates(self.device)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Apply `schedule`, unless a torch scheduler sets the learning rate."""
        optimizer, length = self.trainer.optimizers[0], self.schedule_length
        if self.trainer.lr_scheduler_configs:
            self.current_lr = float(optimizer.param_groups[0]["lr"])
            return
        factor = self.schedule.factor(self.schedule_step, length, self.steps_per_epoch)
        base_lr = learning_rate.resolve_base_lr(optimizer, length, self.lr)
        self.current_lr = learning_rate.set_scheduled_lr(optimizer, base_lr, factor)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, closure: Any = None
    ) -> None:  # type: ignore[override]
        if device_lrs := self.device_learning_rates:
            device_lrs.update(optimizer)
        lrs = [*device_lrs.values] if device_lrs else learning_rate.compute_scaled_lrs(optimizer)
        with learning_rate.override_lrs(optimizer, lrs):
            optimizer.step(closure=closure)

    def clip_and_step(self, trainer: Trainer, optimizer: Optimizer) -> None:
        """Do what Lightning does after the backward pass, with `device_learning_rates`."""
        assert self.device_learning_rates is not None
        algorithm = trainer.gradient_clip_algorithm
        self.configure_gradient_clipping(optimizer, trainer.gradient_clip_val, algorithm)
        with learning_rate.override_lrs(optimizer, [*self.device_learning_rates.values]):
            optimizer.step()

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip directly, because Lightning rejects fused optimizers under bf16."""
        if gradient_clip_val and gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val)
        elif gradient_clip_val:
            torch.nn.utils.clip_grad_norm_(self.parameters(), gradient_clip_val)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if not (self.scheduler_factory and isinstance(scheduler, ReduceLROnPlateau)):
            super().lr_scheduler_step(scheduler, metric)

    def on_train_epoch_end(self) -> None:
        """Step ReduceLROnPlateau. Lightning would do so only after the epoch's checkpoint."""
        for config in self.trainer.lr_scheduler_configs if self.scheduler_factory else ():
            if config.reduce_on_plateau and config.monitor in self.latest_metrics:
                config.scheduler.step(self.latest_metrics[config.monitor])  # type: ignore[arg-type]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["schedule"] = dict(self.schedule.state)
        if self.scheduler_factory and self.trainer.state.fn == "fit":
            checkpoint["schedule_length"] = self.schedule_length

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.schedule.state = dict(checkpoint["schedule"])
        if self.scheduler_factory:
            self._saved_schedule_length = checkpoint.get("schedule_length")
