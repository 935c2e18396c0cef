"""The one path of the learning rate, from the configured value to the optimizer step.

    learning rate of a group = base rate x schedule factor x the group's `lr_scale`

A group's `lr` holds only the first two factors. torch's schedulers and Lightning's `lr_find` write
one value to every group's `lr`, so `lr_scale` is applied for the duration of each step.
"""

import contextlib
import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from vgg_lab.backends.cuda_graph import is_capturing
from vgg_lab.utils.errors import UserError

AUTO_LR, AUTO_LR_STEP_COUNT = 0.1, 1000  # `lr="auto"` is this rate up to this many steps


def compute_auto_lr(total_steps: float) -> float:
    """Return the base rate for `lr="auto"`.

    Gradient noise accumulates like a random walk, so four times the steps get half the rate.
    """
    is_long = AUTO_LR_STEP_COUNT < total_steps < math.inf
    return AUTO_LR * math.sqrt(AUTO_LR_STEP_COUNT / total_steps) if is_long else AUTO_LR


def resolve_base_lr(
    optimizer: Optimizer, total_steps: float, override: float | None
) -> float | None:
    """Return the base rate if it is not the one that `optimizer` was constructed with."""
    if not override and getattr(optimizer, "has_auto_lr", False):
        return compute_auto_lr(total_steps)
    return override


def set_scheduled_lr(optimizer: Optimizer, base_lr: float | None, factor: float) -> float:
    """Set every group's `lr` to its base rate times `factor`, and return the rate to log."""
    for group in optimizer.param_groups:
        group["lr"] = (base_lr or group.setdefault("initial_lr", group["lr"])) * factor
    return (base_lr or optimizer.defaults["lr"]) * factor


def compute_scaled_lrs(optimizer: Optimizer, scale_key: str = "lr_scale") -> list[Any]:
    """Return each group's `lr` times `group[scale_key]`, which defaults to 1."""
    return [group["lr"] * group.get(scale_key, 1.0) for group in optimizer.param_groups]


@contextlib.contextmanager
def override_lrs(optimizer: Optimizer, learning_rates: Sequence[Any]) -> Iterator[None]:
    """Replace each group's `lr` with a float or a device tensor inside the block."""
    groups, keys = list(optimizer.param_groups), ["lr", "capturable"]
    originals = [{key: group[key] for key in keys if key in group} for group in groups]
    for group, learning_rate in zip(groups, learning_rates, strict=True):
        group["lr"] = learning_rate
        if "capturable" in group and is_capturing():  # Fused kernels are the same either way.
            group["capturable"] = True
    try:
        yield
    finally:
        for group, original in zip(groups, originals, strict=True):
            group.update(original)


class DeviceLearningRates:
    """The scaled learning rates in one device tensor, because a CUDA graph would freeze floats.

    Eager steps use it too, so that both kinds of step round alike.
    """

    def __init__(self, device: torch.device) -> None:
        self.values = torch.zeros(0, device=device)

    def update(self, optimizer: Optimizer) -> None:
        """Copy the current rates to the device without waiting for it."""
        learning_rates = compute_scaled_lrs(optimizer)
        if len(learning_rates) != len(self.values):
            self.values = self.values.new_empty(len(learning_rates))
        self.values.copy_(torch.tensor(learning_rates).pin_memory(), non_blocking=True)


def build_scheduler_config(
    factory: Callable[..., Any], optimizer: Optimizer, total_steps: float
) -> dict[str, Any]:
    """Build a torch scheduler, and return it as Lightning's `lr_scheduler` dictionary.

    Args:
        factory: Takes the optimizer, and `total_steps` if it has that parameter without a value.
            Returns a scheduler, or a dictionary with "scheduler" and "interval".
        optimizer: The optimizer to schedule.
        total_steps: The length of the run.
    """
    parameters = inspect.signature(factory).parameters
    lengths = [parameters[name].default for name in ("total_steps", "epochs") if name in parameters]
    needs_length = "total_steps" in parameters and set(lengths) <= {None, inspect.Parameter.empty}
    result = factory(optimizer, **({"total_steps": total_steps} if needs_length else {}))
    config = result if isinstance(result, dict) else {"scheduler": result}
    if not isinstance(scheduler := config["scheduler"], LRScheduler):
        raise UserError(f"scheduler must build one of torch's LRSchedulers, not {type(scheduler)}.")
    is_per_step = isinstance(scheduler, OneCycleLR | CyclicLR)
    defaults: dict[str, Any] = {"interval": "step" if is_per_step else "epoch"}
    if isinstance(scheduler, ReduceLROnPlateau):
        defaults["monitor"] = "val/loss" if scheduler.mode == "min" else "val/top1"
        defaults["strict"] = False  # An epoch may have no validation.
    return defaults | config


def rebuild_scheduler(
    factory: Callable[..., Any], optimizer: Optimizer, total_steps: float, step_count: int
) -> LRScheduler:
    """Build a torch scheduler for a changed `total_steps`, and step it `step_count` times."""
    for group in optimizer.param_groups:
        group["lr"] = group["initial_lr"]
    scheduler = build_scheduler_config(factory, optimizer, total_steps)["scheduler"]
    with warnings.catch_warnings(action="ignore"):  # about steps that the optimizer did not take
        for _ in range(step_count):
            scheduler.step()
    return scheduler
