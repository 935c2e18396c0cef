"""The checkpoint format: Lightning's dictionary, plus a description of the model in plain data."""

import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vgg_lab.checkpoints.integrity import check_serialization_format, verify_zip_checksums
from vgg_lab.checkpoints.migrations import FORMAT_VERSION, KEY, migrate_checkpoint
from vgg_lab.models.base import ImageModel, describe_head, restore_head
from vgg_lab.models.localization import LocalizationModel
from vgg_lab.models.preprocessing import Preprocessing
from vgg_lab.models.pruning import remove_masks
from vgg_lab.models.spec import Architecture
from vgg_lab.models.vgg import VGG
from vgg_lab.models.wrapper import ModuleWrapper, build_module_wrapper
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.files import open_atomically


def describe(model: ImageModel) -> dict[str, Any]:
    """Return all that is needed to build this model again."""
    model.check_unchanged()
    return {
        "format_version": FORMAT_VERSION,
        "architecture": asdict(model.architecture) if isinstance(model, VGG) else None,
        "module": model.description if isinstance(model, ModuleWrapper) else None,
        "preprocessing": asdict(model.preprocessing),
        "class_names": [str(name) for name in model.class_names],
        "per_class_boxes": model.per_class if isinstance(model, LocalizationModel) else None,
        **describe_head(model),
    }


def rebuild(description: Mapping[str, Any], state: Mapping[str, Tensor], file: Path) -> Any:
    """Build the described model in eval mode, without copying the tensors if possible."""
    if not (description.get("architecture") or description.get("module")):
        raise UserError(
            f"{file} was saved from a module that vgg-lab did not build, so it cannot build it "
            "again. Use Classifier.load_from_checkpoint(file, net=your_module)."
        )
    try:
        arguments = Preprocessing(**description["preprocessing"]), description["class_names"]
        per_class = description["per_class_boxes"]
        model: ImageModel
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            if description.get("module"):
                model = build_module_wrapper(
                    description["module"], *arguments, starting_weights=False
                )
            else:
                layers = Architecture(**description["architecture"])
                model = (
                    VGG(layers, *arguments)
                    if per_class is None
                    else LocalizationModel(layers, *arguments, per_class)
                )
        # Assigning saves a copy of a large model, but would untie weights that a module shares.
        can_assign = isinstance(model, VGG) and not model.architecture.blocks
        if isinstance(model, VGG) and not can_assign:  # Only its blocks have memory yet.
            for name in (name for name, layer in model.plan.items() if not layer.block):
                model.layers[name].to_empty(device="cpu")
        model.load_state_dict(
            {key: value.contiguous() for key, value in state.items()}, assign=can_assign
        )
    except (KeyError, TypeError, RuntimeError) as error:
        raise UserError(f"The weights in {file} do not make a model: {str(error)[:300]}") from None
    restore_head(model, description)
    return model.float().eval()


def add_calibration(file: Path, model: ImageModel, is_selected: bool = False) -> None:
    """Store the model's calibration and novelty detector in a checkpoint of the same weights.

    `is_selected` says that val chose these weights over the last step's, or their thresholds.
    """
    checkpoint = read_file(file)
    checkpoint[KEY] |= describe_head(model)
    checkpoint[KEY]["data"]["selected_on_val"] = is_selected
    checkpoint["novelty"] = model.novelty and model.novelty._asdict()
    write_file(checkpoint, file)


def write_model(model: ImageModel, trained_on: dict[str, Any] | None, file: Path) -> None:
    """Write a model as a checkpoint that `weights=` loads."""
    contents = {
        KEY: describe(model) | {"data": trained_on},
        "state_dict": model.state_dict(prefix="net."),
        "novelty": model.novelty and model.novelty._asdict(),
    }
    write_file(contents, file)


def get_model_state(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the model's own tensors, out of the LightningModule's."""
    state = remove_masks(checkpoint["state_dict"])
    return {key.removeprefix("net."): state[key] for key in state if key.startswith("net.")}


def read_file(file: Path) -> dict[str, Any]:
    """Read a torch file as tensors and plain data. Nothing in it is imported or called."""
    check_serialization_format(file)
    if zipfile.is_zipfile(file):
        verify_zip_checksums(file)
    try:
        contents = torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        if zipfile.is_zipfile(file):
            raise UserError(
                f"{file} holds Python objects, and loading those could run code. "
                "Save the model's state_dict() instead."
            ) from None
        contents = None
    except (FileNotFoundError, PermissionError, MemoryError):
        raise
    except Exception:  # a damaged file fails in many ways
        contents = None
    if not isinstance(contents, dict):
        raise UserError(f"{file} is cut short, damaged, or not a file of weights.")
    migrate_checkpoint(contents, file)
    return contents


def write_file(contents: Mapping[str, Any], file: Path) -> None:
    """Write a torch file atomically."""
    try:
        with open_atomically(file) as stream:
            torch.save(contents, stream)
    except (OSError, RuntimeError) as error:  # torch's writer hides the OSError behind its own
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise UserError(f"Cannot write {file}: {cause}. The previous file is unchanged.") from None
