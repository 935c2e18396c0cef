"""Migrating what earlier releases wrote to the current format, in memory and at load.

| format | releases | differences from the next |
|---|---|---|
| 1 | 0.1 | no calibration, white level, position or training record; `lr_scale` folded into `lr` |
| 2 | 0.2 to 0.4 | no task, thresholds, logit offsets, groups, resize mode or callbacks group |
| 3 | 0.5 | |
"""

import contextlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from vgg_lab.config.composition import compose
from vgg_lab.config.data import CROP_AREA
from vgg_lab.config.train import CROSS_ENTROPY, DEFAULT_LABEL_SMOOTHING
from vgg_lab.runs.directory import find_runs
from vgg_lab.utils.errors import UserError

FORMAT_VERSION = 3
KEY = "vgg_lab"  # of the model's description in a checkpoint or an export


def migrate_description(description: dict[str, Any], file: object = "The file") -> dict[str, Any]:
    """Update a model's description in place, and return it. Reject one from a later release."""
    if (version := description.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{file} has checkpoint format {version}, but this vgg-lab reads up to format "
            f"{FORMAT_VERSION}. It was written by a newer release: upgrade vgg-lab."
        )
    defaults: dict[str, Any] = {
        "module": None,
        "temperature": 1.0,
        "logit_offsets": None,
        "data": None,
    }
    task_name = "multiclass" if description.get("per_class_boxes") is None else "localization"
    defaults |= dict.fromkeys(("output_scale", "output_shift", "thresholds"))
    defaults |= {"task_name": task_name, "positive_class": 1}
    description |= defaults | description | {"format_version": FORMAT_VERSION}
    description.get("preprocessing", {}).setdefault("white_level", 65535)
    if data := description["data"]:
        data |= {"white_level": 65535, "split_version": 1} | data
    return description


def migrate_checkpoint(checkpoint: dict[str, Any], file: object = "The checkpoint") -> None:
    """Update a checkpoint in place. A checkpoint of another library is left unchanged."""
    if KEY not in checkpoint:
        return
    if checkpoint[KEY].get("format_version") == 1 and "optimizer_states" in checkpoint:
        _migrate_format_1_training_state(checkpoint)
    migrate_description(checkpoint[KEY], file)


def _migrate_format_1_training_state(checkpoint: dict[str, Any]) -> None:
    for optimizer_state in checkpoint["optimizer_states"]:
        for group in optimizer_state["param_groups"]:
            group["lr_scale"] = 1.0  # `initial_lr` already includes it.
    if best := checkpoint["callbacks"].get("RunCheckpoint", {}).get("best"):
        best["score"] = best.pop("merit", None)
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    if progress["is_last_batch"]:
        checkpoint["position"] = checkpoint["epoch"] + 1, 0
    else:
        accumulation = max(1, round(progress["total"]["ready"] / max(checkpoint["global_step"], 1)))
        checkpoint["position"] = checkpoint["epoch"], progress["current"]["ready"] // accumulation


def migrate_config(stored: dict[str, Any], command: str) -> dict[str, Any]:
    """Return a run's config.yaml with the defaults of the keys that its release did not have."""
    defaults: Any = OmegaConf.to_container(compose(command))
    if command == "train" and "imports" not in stored:  # format 1
        if stored.get("localization") and stored["objective"] == "top1":
            stored["objective"] = "localization_error"
        augment = stored["data"]["augment"]
        if augment["scale"] is not None:
            augment["area"] = None  # It had no effect beside `scale`.
        if augment["area"] is not None:
            augment["shift"] = 0  # It had no effect beside `area`.
        stored["choices"]["loss"] = "cross_entropy"
    if command == "train" and "callbacks" not in stored["choices"]:  # formats 1 and 2
        stored["choices"]["callbacks"] = "default"
        stored["callbacks"] = defaults["callbacks"] | stored.get("callbacks", {})
    if "data" in stored:
        base: Any = OmegaConf.to_container(compose("data/base").data)
        augment = base["augment"] | stored["data"].get("augment", {})
        stored["data"] = base | stored["data"] | {"augment": augment}
    for group in ("checkpoint", "health", "distillation"):
        if group in stored and group in defaults:
            stored[group] = defaults[group] | stored[group]
    return {key: defaults[key] for key in defaults if key not in ("hydra", "resume")} | stored


def apply_legacy_training_defaults(
    config: dict[str, Any], typed: Collection[str], sweep_directory: Path
) -> dict[str, Any]:
    """Return a job's config with the defaults that preceded `task`, if the sweep began then."""
    for run in find_runs(sweep_directory.absolute()) if sweep_directory.is_dir() else ():
        with contextlib.suppress(UserError):  # a damaged run
            if "optimizer" in (stored := run.read_config()) and "task" not in stored:
                break
    else:
        return config
    defaults = {"balance_classes": ("auto", False), "objective": (None, "top1")}
    if config["localization"]:
        defaults["objective"] = None, "localization_error"
    if config["loss"] == CROSS_ENTROPY:
        defaults["label_smoothing"] = None, DEFAULT_LABEL_SMOOTHING
    return config | {
        key: legacy_value
        for key, (current_value, legacy_value) in defaults.items()
        if config[key] == current_value and (key not in typed or current_value is None)
    }


def apply_legacy_defaults(
    data: dict[str, Any], typed: Collection[str], sweep_directory: Path
) -> dict[str, Any]:
    """The `data.*` settings of a sweep's job, with the fixed defaults that preceded `auto`.

    They apply only if a release up to 0.4.0 began the sweep, so that its jobs stay comparable.

    Args:
        data: The job's composed `data.*` settings.
        typed: The keys on its command line.
        sweep_directory: The value of `hydra.sweep.dir`.
    """
    augment = data["augment"]
    if "auto" not in (data["resize_mode"], augment["area"], augment["flip"]):
        return data
    if (stored_augment := _find_legacy_augment(sweep_directory, data["source"])) is None:
        return data
    defaults = {
        "resize_mode": None,
        "augment.area": None if augment["scale"] else list(CROP_AREA),
        "augment.flip": stored_augment["flip"] or True,
    }
    updated = data | {"augment": dict(augment)}
    for key, value in defaults.items():
        group_name, _, name = key.rpartition(".")
        group = updated[group_name] if group_name else updated
        if group[name] == "auto" and f"data.{key}" not in typed:
            group[name] = value
    return updated


def _find_legacy_augment(sweep_directory: Path, source: str) -> dict[str, Any] | None:
    """The `data.augment` of a run on `source` that has no `resize_mode` and no `auto` setting."""
    for run in find_runs(sweep_directory.absolute()) if sweep_directory.is_dir() else ():
        with contextlib.suppress(UserError, KeyError):  # a damaged run, or another command's
            data = run.read_config()["data"]
            if data["source"] == source:
                augment = data["augment"]
                has_auto = "auto" in (augment["area"], augment["flip"])
                return None if has_auto or data.get("resize_mode") else augment
    return None
