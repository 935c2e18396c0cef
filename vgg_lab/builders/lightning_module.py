"""The LightningModule that the train command's config describe."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from vgg_lab.builders.instantiation import (
    drop_inherited_keys,
    instantiate_callable,
    instantiate_component,
    instantiate_partial,
    resolve_target,
    wrap_config_errors,
)
from vgg_lab.config.base import Component
from vgg_lab.config.train import CROSS_ENTROPY, DistillationConfig, TrainConfig
from vgg_lab.data.datamodule import ImageDataModule
from vgg_lab.models.base import ImageModel
from vgg_lab.runs.metrics import parse_objective
from vgg_lab.tasks.base import Task
from vgg_lab.tasks.registry import get_task
from vgg_lab.training.classifier import Classifier
from vgg_lab.training.distillation import Distillation
from vgg_lab.training.learning_rate import AUTO_LR, build_scheduler_config
from vgg_lab.training.muon import Muon
from vgg_lab.training.parameter_groups import build_parameter_groups
from vgg_lab.training.schedules import Plateau, Schedule
from vgg_lab.utils.errors import UserError, format_names, require_choice

log = logging.getLogger(__name__)

MIN_IMBALANCE = 4  # the ratio of class sizes from which `balance_classes=auto` applies


def build_lightning_module(
    config: TrainConfig,
    model: ImageModel,
    freeze: str | None,
    teachers: list[Any],
    data: ImageDataModule,
    has_val: bool,
) -> Classifier:
    """Build the module, with its loss, optimizer, schedule and teachers.

    Args:
        config: The run's config.
        model: The model to train.
        freeze: The name of its last frozen layer.
        teachers: The models in `teacher=`.
        data: The run's data.
        has_val: Whether the run has validation images.
    """
    task = get_task(model)
    is_default_temperature = config.distillation.temperature == DistillationConfig().temperature
    task.reject_unsupported(
        {
            "repeat_hard_images": config.repeat_hard_images,
            "distillation.temperature": not is_default_temperature,
        }
    )
    balance_classes, objective = _resolve_balancing(config, task, data)
    objective_name = parse_objective(objective)[0]
    if not (config.module or has_user_callbacks(config)):  # Nothing else can log a metric.
        require_choice("objective", objective_name, task.metric_names)
    component = drop_inherited_keys("optimizer", config.optimizer, config.choices["optimizer"])
    if component.get("lr") == "auto" and not _is_muon(component):
        if config.choices["optimizer"] != "muon":
            raise UserError("optimizer.lr=auto is for optimizer=muon. Give a number.")
        component = {**component, "lr": AUTO_LR}  # It inherited Muon's key.
    optimizer, schedule = instantiate_partial("optimizer", component), _build_schedule(config)
    with wrap_config_errors("optimizer"):  # A dry run finds errors before anything is written.
        test_optimizer = optimizer(build_parameter_groups(model))
    if not isinstance(test_optimizer, Optimizer):
        raise UserError(f"optimizer._target_={component['_target_']} makes no torch Optimizer.")
    endless = config.trainer.is_unbounded
    if isinstance(schedule, Schedule):
        schedule.check_length(float("inf") if endless else 1)
        needs_val = isinstance(schedule, Plateau)
    else:
        with wrap_config_errors("scheduler"):
            scheduler_config = build_scheduler_config(
                schedule, test_optimizer, float("inf") if endless else 1000
            )
        monitored = ["train/loss", *(f"val/{name}" for name in task.metric_names)]
        monitored += ["train/top1"] * ("top1" in task.metric_names) + [f"val/{objective_name}"]
        if scheduler_config.get("monitor", "val/loss") not in monitored:
            names = format_names(dict.fromkeys(monitored), 20)
            raise UserError(f"scheduler.monitor must be one of: {names}.")
        needs_val = scheduler_config.get("monitor", "").startswith("val/")
    if not has_val and (needs_val or config.early_stopping):
        key = "This scheduler" if needs_val else "early_stopping"
        raise UserError(f"{key} needs validation images. Add some, or turn it off.")
    if objective_name == "roc_auc" and len(model.class_names) != 2:
        raise UserError(f"objective=roc_auc needs two classes, not {len(model.class_names)}.")
    distillation = Distillation(teachers, **dict(config.distillation)) if teachers else None
    if distillation:
        distillation.prepare(model.class_names, torch.device("cpu"))
    make_module = instantiate_partial("module", config.module) if config.module else Classifier
    loss = None if config.loss == CROSS_ENTROPY else instantiate_callable("loss", config.loss)
    with wrap_config_errors("module"):
        module = make_module(
            net=model,
            optimizer=optimizer,
            schedule=schedule,
            loss=loss,
            label_smoothing=config.label_smoothing,
            balance_classes=balance_classes,
            freeze=freeze,
            trunk_lr_scale=config.trunk_lr_scale,
            distillation=distillation,
            objective=objective,
        )
    if not isinstance(module, Classifier):
        raise UserError("module._target_ must be a subclass of vgg_lab.Classifier.")
    if config.localization:
        module.task.box_weight = config.localization.box_weight  # type: ignore[attr-defined]
    if config.cuda_graphs != "auto":  # A subclass's constructor need not take the argument.
        module.cuda_graphs = config.cuda_graphs
    if config.compile is True:
        module.compile_model()
    return module


def has_user_callbacks(config: TrainConfig) -> bool:
    targets = (str(callback.get("_target_")) for callback in config.callbacks.values() if callback)
    return not all(target.startswith("vgg_lab.callbacks.") for target in targets)


def _resolve_balancing(config: TrainConfig, task: Task, data: ImageDataModule) -> tuple[bool, str]:
    """Return whether to balance the classes, and the objective."""
    ratio = 1.0
    if task.name == "multiclass" and not data.dataset.source.is_benchmark:
        counts = [count for count in data.get_split("train").count_by_class() if count]
        ratio = max(counts) / min(counts)
    # Only the data decides the objective, so that the jobs of a sweep are ranked by one metric.
    is_imbalanced = bool(ratio >= MIN_IMBALANCE)
    objective = config.objective or ("balanced_accuracy" if is_imbalanced else task.metric_names[0])
    if config.balance_classes != "auto":
        return config.balance_classes, objective
    if is_balanced := is_imbalanced and config.loss == CROSS_ENTROPY:
        log.info("Balancing the classes, which differ by %.0f:1 (balance_classes=auto)", ratio)
    return is_balanced, objective


def _is_muon(component: Component) -> bool:
    target = resolve_target("optimizer", component)
    return isinstance(target, type) and issubclass(target, Muon)


def _build_schedule(config: TrainConfig) -> Schedule | Callable[..., Any]:
    target, option = resolve_target("scheduler", config.scheduler), config.choices["scheduler"]
    is_built_in = isinstance(target, type) and issubclass(target, Schedule)
    # Our `warmup` is a fraction of the run, and may mean something else to another scheduler.
    component = drop_inherited_keys("scheduler", config.scheduler, option, foreign=not is_built_in)
    if is_built_in:
        return instantiate_component("scheduler", component)
    return functools.partial(_build_torch_scheduler, component)


def _build_torch_scheduler(component: Component, optimizer: Optimizer, total_steps: float) -> Any:
    """The value TOTAL_STEPS stands for the run's length. Lightning reads the two other keys."""
    config = {key: component[key] for key in ("interval", "monitor") if key in component}
    arguments = {key: value for key, value in component.items() if key not in config}
    for key in [key for key in arguments if "lr" in key and arguments[key] == "auto"]:
        arguments[key] = optimizer.defaults["lr"]  # It was written as ${optimizer.lr}.
    for key in [key for key, value in arguments.items() if value == "TOTAL_STEPS"]:
        if total_steps == float("inf"):
            raise UserError(f"scheduler.{key} needs trainer.max_epochs or trainer.max_steps.")
        arguments[key] = total_steps
        require_choice(
            "With TOTAL_STEPS, scheduler.interval", config.setdefault("interval", "step"), ["step"]
        )
    require_choice("scheduler.interval", config.get("interval", "step"), ("step", "epoch"))
    return config | {"scheduler": instantiate_partial("scheduler", arguments)(optimizer)}
