"""Lightning's Trainer, its callbacks and its loggers, from the train command's config."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.utils import instantiate
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import (
    Checkpoint,
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    StochasticWeightAveraging,
    Timer,
)
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

from vgg_lab.builders.instantiation import instantiate_all, wrap_config_errors
from vgg_lab.callbacks.buffer_broadcast import DeferredBufferBroadcast
from vgg_lab.callbacks.compilation import CompileLongRuns
from vgg_lab.callbacks.ema import EMAWeightAveraging
from vgg_lab.callbacks.hard_images import HardImages
from vgg_lab.callbacks.health_check import DEFAULT_PATIENCE, HealthCheck
from vgg_lab.callbacks.image_logger import ImageLogger
from vgg_lab.callbacks.progress import RunProgress
from vgg_lab.callbacks.progressive_resizing import ProgressiveResizing
from vgg_lab.checkpoints.io import AtomicCheckpointIO
from vgg_lab.config.train import TrainConfig, TrainerConfig
from vgg_lab.launch.processes import is_launched_externally
from vgg_lab.models.base import ImageModel
from vgg_lab.runs.directory import RunDirectory
from vgg_lab.runs.metrics import get_tiebreak_metric, parse_objective
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.hardware import Hardware, is_discrete

# These would change a run's length or its last weights without updating its checkpoints.
_UNSUPPORTED_CALLBACKS = {
    Timer: "Set trainer.max_time.",
    StochasticWeightAveraging: "Set ema=, or use Lightning's WeightAveraging.",
    GradientAccumulationScheduler: "Here accumulation divides data.batch_size, which is fixed.",
}


def get_world_size() -> int:
    return int(os.environ["WORLD_SIZE"]) if is_launched_externally() else 1


def check_trainer(config: TrainerConfig, hardware: Hardware) -> None:
    """Reject arguments that Lightning would reject late, or not at all."""
    if config.sync_batchnorm and not is_discrete(hardware.accelerator):
        raise UserError("trainer.sync_batchnorm works only on GPUs.")
    if hardware.precision == "16-mixed" and hardware.accelerator == "cpu":
        raise UserError("trainer.precision=16-mixed trains only on GPUs. Use bf16-mixed or auto.")
    if config.num_nodes not in (1, get_world_size() // len(hardware.indices)):
        raise UserError(
            f"trainer.num_nodes={config.num_nodes}, but {get_world_size()} ranks were started."
        )


def build_callbacks(
    config: TrainConfig, directory: RunDirectory, model: ImageModel
) -> list[Callback]:
    """Build the callbacks under `callbacks.*`, and those that other config keys enable."""
    callbacks = instantiate_all("callbacks", config.callbacks, Callback)
    # These observe, so they come after the callbacks that may change a batch or a metric.
    health_checks = [callback for callback in callbacks if isinstance(callback, HealthCheck)]
    displays = [
        callback for callback in callbacks if isinstance(callback, RunProgress | ImageLogger)
    ]
    callbacks = [callback for callback in callbacks if callback not in (*health_checks, *displays)]
    for callback in callbacks:
        for callback_type, hint in _UNSUPPORTED_CALLBACKS.items():
            if isinstance(callback, callback_type):
                raise UserError(f"callbacks: {callback_type.__name__} cannot be used here. {hint}")
        if isinstance(callback, ModelCheckpoint):
            callback.dirpath = callback.dirpath or str(directory.path / "callback_checkpoints")
            if Path(callback.dirpath).resolve() == directory.last_checkpoint.parent.resolve():
                raise UserError("callbacks: ModelCheckpoint's dirpath holds the run's own files.")
    if config.health.patience != DEFAULT_PATIENCE:
        if not health_checks and config.health.patience is not None:
            raise UserError("health.patience needs callbacks.health_check, which is disabled.")
        for health_check in health_checks:
            health_check.patience = config.health.patience
    callbacks += health_checks
    if config.compile == "auto":
        callbacks.append(CompileLongRuns())
    if get_world_size() > 1:
        callbacks.append(DeferredBufferBroadcast())
    if patience := config.early_stopping:
        name = get_tiebreak_metric(has_boxes=config.localization is not None)
        mode = "max" if parse_objective(name)[1] else "min"
        callbacks.append(EarlyStopping(f"val/{name}", patience=patience, mode=mode, strict=False))
    if config.ema is not None:
        callbacks.append(EMAWeightAveraging(config.ema))
    if config.progressive_resizing:
        callbacks.append(resizing := ProgressiveResizing(config.progressive_resizing))
        resizing.check_model(model)
    if config.repeat_hard_images:
        callbacks.append(HardImages())
    return [*callbacks, *displays]


def build_trainer(
    config: TrainerConfig,
    hardware: Hardware,
    callbacks: Sequence[Callback] = (),
    loggers: Sequence[Logger] = (),
    checkpoint: dict[str, Any] | None = None,
) -> Trainer:
    """Build a Trainer for ranks that already exist. It will resume from `checkpoint`."""
    ranks, on_cpu = get_world_size(), hardware.accelerator == "cpu"
    # DDP regroups its buckets after a process's first step, which changes the order of the sums.
    # Looking for unused parameters turns that off, so a resumed run rounds like a continuous one.
    find_unused = on_cpu or config.strategy == "ddp_find_unused_parameters_true"
    ddp: dict[str, Any] = {
        "find_unused_parameters": find_unused,
        "gradient_as_bucket_view": not on_cpu,
    }
    ddp |= {"parallel_devices": hardware.devices, "process_group_backend": hardware.backend}
    has_indices = is_discrete(hardware.accelerator)
    fixed: dict[str, Any] = {
        "accelerator": hardware.accelerator,
        "devices": list(dict.fromkeys(hardware.indices)) if has_indices else len(hardware.indices),
        "num_nodes": ranks // len(hardware.indices),
        "precision": hardware.precision,
        "strategy": DDPStrategy(**ddp) if ranks > 1 else "auto",
        # With these environments, Lightning neither starts ranks nor looks for a cluster.
        "plugins": [
            AtomicCheckpointIO(checkpoint),
            TorchElasticEnvironment() if ranks > 1 else LightningEnvironment(),
        ],
        "max_epochs": config.max_epochs or -1,
        "max_steps": config.max_steps or -1,
        "max_time": None,  # RunCheckpoint enforces it, and marks the run as unfinished.
        "callbacks": list(callbacks),
        "logger": list(loggers) or False,
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
    }
    defaults: dict[str, Any] = {
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
        "num_sanity_val_steps": 0,
        "benchmark": not config.deterministic,
    }
    with wrap_config_errors("trainer"):
        extra = instantiate(config.model_extra, _convert_="all") if config.model_extra else {}
        return Trainer(**{**defaults, **dict(config), **extra, **fixed})
