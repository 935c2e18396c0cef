"""Data settings that come from another run: that of `weights=`."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from vgg_lab.config.composition import get_group_defaults
from vgg_lab.runs.directory import RunDirectory
from vgg_lab.utils.errors import UserError

# These say how a model is fed. All other keys say which images there are, and how they are split.
_NOT_INHERITED = (
    "batch_size num_workers image_size resize resize_mode mean std augment transforms".split()
)


def inherit_data_config(config: dict[str, Any], overridden_keys: Collection[str]) -> dict[str, Any]:
    """The `data.*` settings: the user's, over the earlier run's, over the source's usual ones.

    Args:
        config: The new run's composed config.
        overridden_keys: The keys on its command line.
    """
    stored = _read_source_config(config).get("data")
    # A Dataset is code, and code that weights name never runs.
    if not isinstance(stored, dict) or stored.get("source") in (None, "dataset"):
        raise UserError(
            "Give weights= a training run, or name the data too, as in data=folder data.root=."
        )
    data = get_group_defaults("data", stored["source"])
    base = get_group_defaults("data", config["choices"]["data"])
    data |= {key: stored[key] for key in (data.keys() & stored.keys()) - set(_NOT_INHERITED)}
    data["resize_mode"] = None  # as in the weights
    # A mirror image may be of another class, and `auto` must not override an explicit choice.
    if not (flip := stored["augment"]["flip"]):
        data["augment"]["flip"] = False
    elif flip != "auto" and data["augment"]["flip"] == "auto":
        data["augment"]["flip"] = flip if stored["source"] == "boxes" else True

    def select_overrides(
        values: dict[str, Any], defaults: dict[str, Any], prefix: str
    ) -> dict[str, Any]:
        return {
            k: v for k, v in values.items() if v != defaults.get(k) or prefix + k in overridden_keys
        }

    augment = select_overrides(config["data"]["augment"], base["augment"], "data.augment.")
    return (
        data
        | select_overrides(config["data"], base, "data.")
        | {"augment": data["augment"] | augment}
    )


def inherit_task(config: dict[str, Any]) -> str | None:
    """Return the value of `task=`, or else that in the run of `weights=`."""
    return config["task"] or _read_source_config(config).get("task")


def _read_source_config(config: dict[str, Any]) -> dict[str, Any]:
    path = Path(str(config["weights"])).expanduser()
    directory = RunDirectory(path.parents[1] if path.parent.name == "checkpoints" else path)
    return directory.read_config() if directory.is_used else {}
