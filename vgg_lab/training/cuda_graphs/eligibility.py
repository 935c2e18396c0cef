"""Deciding how much of a run's training step can be captured."""

from collections.abc import Iterator, Sequence

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import nn

from vgg_lab.training.cuda_graphs.python_state import is_user_code

_GRADIENT_HOOKS = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)
_UPDATE_METHODS = (
    "backward",
    "optimizer_step",
    "optimizer_zero_grad",
    "configure_gradient_clipping",
    *_GRADIENT_HOOKS,
)
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def find_capture_obstacle(module: LightningModule) -> str | None:
    """Return why not even the forward and backward passes can be captured, or None."""
    if not module.automatic_optimization:
        return "the module uses manual optimization"
    if _find_override(module, ["training_step"]):
        return "the module overrides training_step"
    if module.trainer.precision == "16-mixed":
        return "16-mixed scales the loss by a factor that the host chooses"
    if type(strategy := module.trainer.strategy) not in (SingleDeviceStrategy, DDPStrategy):
        return f"{type(strategy).__name__} is not supported"
    if module.trainer._detect_anomaly:
        return "detect_anomaly checks each operation"
    for name, part in module.named_modules():
        if isinstance(part, nn.SyncBatchNorm):
            return "synchronised batch norm communicates in each layer"
        if any(not _is_own(hook) for hook in _iterate_hooks(part)):
            return f"{name or 'the module'} has a hook, which a replay would not call"
    return None


def find_update_obstacle(module: LightningModule, has_device_learning_rates: bool) -> str | None:
    """Return why clipping and the optimizer must run outside the graph, or None."""
    trainer = module.trainer
    if isinstance(trainer.strategy, DDPStrategy):
        return "gradients are reduced between the ranks"
    if trainer.accumulate_grad_batches > 1:
        return "gradients are accumulated"
    if not has_device_learning_rates:
        return "the optimizer is not a fused SGD, Adam, AdamW or Muon"
    if name := _find_override(module, _UPDATE_METHODS):
        return f"the module overrides {name}"
    for callback in _get_callbacks(trainer):
        if not _is_own(callback) and (name := _find_override(callback, _GRADIENT_HOOKS)):
            return f"{type(callback).__name__} implements {name}"
    return None


def has_user_code(module: LightningModule) -> bool:
    """Whether the run has code that is not known to leave the step's Python values constant."""
    parts = [*module.modules(), getattr(module, "loss", module)]
    return (
        bool(module.trainer.lr_scheduler_configs)
        or any(map(is_user_code, parts))
        or not all(map(_is_own, _get_callbacks(module.trainer)))
    )


def _get_callbacks(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def _is_own(value: object) -> bool:
    return str(getattr(value, "__module__", "")).startswith("vgg_lab.")


def _iterate_hooks(module: nn.Module) -> Iterator[object]:
    for name in _MODULE_HOOKS:
        yield from getattr(module, name).values()


def _find_override(instance: object, names: Sequence[str]) -> str | None:
    """Return the first method that neither this package nor Lightning's base class defines."""
    for name in names:
        method = getattr(instance, name)
        defaults = getattr(Callback, name, None), getattr(LightningModule, name, None)
        if getattr(method, "__func__", method) not in defaults and not _is_own(method):
            return name
    return None
