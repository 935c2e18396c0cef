"""What may change when a run is resumed."""

import contextlib
import json
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vgg_lab.checkpoints.migrations import migrate_config
from vgg_lab.config.base import CommandConfig
from vgg_lab.config.train import DEFAULT_LABEL_SMOOTHING, TrainConfig
from vgg_lab.runs.comparison import INCIDENTAL_KEYS, RESOLVED_KEYS
from vgg_lab.runs.directory import RunDirectory, find_runs, flatten_dict
from vgg_lab.utils.errors import UserError, format_names

_PLACEMENT = (
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.strategy"),
    *("trainer.accumulate_grad_batches", "compile"),
)


def build_resumed_config(
    directory: RunDirectory, overrides: dict[str, Any], keys: Iterable[str]
) -> TrainConfig:
    """The run's own settings, with the overridden `keys` taken from the `overrides` config."""
    if directory.path.is_dir() and not directory.is_used and find_runs(directory.path):
        raise UserError(
            f"resume: {directory.path} holds other runs. Name one, or to resume a sweep, "
            "repeat its command with this directory as hydra.sweep.dir."
        )
    if "optimizer" not in directory.read_config():
        raise UserError(f"resume: {directory.path} is not a training run.")
    config = migrate_config(directory.read_config(), "train")
    resumable_keys = list(TrainConfig.list_resumable_keys())
    for key in set(keys) - {"resume"}:
        *groups, name = key.split(".")
        if key in config["choices"]:
            groups = ["choices"]
        old, new = _get_group(config, groups), _get_group(overrides, groups)
        if key in resumable_keys:
            old[name] = new[name]
        elif old.get(name) != new.get(name):
            raise UserError(
                f"{key} cannot change on resume, or the run would not be one experiment. "
                f"These can: {', '.join(resumable_keys)}.\n"
                "To start a new run from this one, use weights=."
            )
    return TrainConfig(**config)


def _get_group(config: Any, path: list[str]) -> Any:
    for name in path:
        config = config.get(name) or {}
    return config


def check_same_job(directory: RunDirectory, command: str, config: CommandConfig) -> bool:
    """Reject a sweep's job whose directory holds a different one. Returns whether it is as long."""
    changed = _find_changed_keys(directory, command, config)
    lengths = [key for key in changed if key.startswith("trainer.max_")]
    # What is still to be computed may move to other devices. A result must be of these settings.
    is_final = directory.read_result()["status"] == "finished" and not lengths
    allowed_keys = (*INCIDENTAL_KEYS, *lengths, *(() if is_final else _PLACEMENT))
    if conflicts := [key for key in changed if key not in allowed_keys]:
        stored_values = [f"{key}={_format_value(changed[key])}" for key in conflicts]
        raise UserError(
            f"{directory.path} holds a run with other settings: {format_names(conflicts)}. "
            f"Use a new hydra.sweep.dir, or give that run's values: {shlex.join(stored_values)}"
        )
    return not lengths


def find_same_job(
    sweep: Path, job_directory: RunDirectory, command: str, config: CommandConfig
) -> RunDirectory | None:
    """Return the sweep's run with exactly this config, unless it is in `job_directory`."""
    if job_directory.is_used:
        with contextlib.suppress(UserError):
            if not _find_changed_keys(job_directory, command, config):
                return None
    expected = flatten_dict(config.model_dump(mode="json"))
    for run in find_runs(sweep.absolute()):
        with contextlib.suppress(UserError):  # a damaged run, or another command's
            stored = run.read_flat_config()
            # The full comparison is slow. It is for runs whose shared keys already agree.
            keys = (stored.keys() & expected.keys()) - {*RESOLVED_KEYS, "data.augment.area"}
            if all(stored[key] == expected[key] for key in keys) and not _find_changed_keys(
                run, command, config
            ):
                return run
    return None


def _find_changed_keys(
    directory: RunDirectory, command: str, config: CommandConfig
) -> dict[str, Any]:
    """Return the stored value of each key that `config` changes."""
    stored = type(config)(**migrate_config(directory.read_config(), command))
    old, new = (flatten_dict(version.model_dump(exclude_none=True)) for version in (stored, config))
    result = directory.read_result()
    for key in RESOLVED_KEYS:  # A default equals the value that it resolved to.
        if old.get(key) in (None, "auto") and key in result and new.get(key) == result[key]:
            old[key] = result[key]
    if "label_smoothing" not in new and old.get("label_smoothing") == DEFAULT_LABEL_SMOOTHING:
        del old["label_smoothing"]
    return {key: old.get(key) for key in old | new if old.get(key) != new.get(key)}


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
