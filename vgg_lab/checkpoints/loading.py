"""`weights=`: a run directory, a checkpoint, an export, another library's file, or a name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from vgg_lab.checkpoints import format as checkpoint
from vgg_lab.checkpoints import pretrained
from vgg_lab.checkpoints.converters import foreign
from vgg_lab.checkpoints.converters import keras as keras_files
from vgg_lab.checkpoints.converters.assembly import ExpectedInput, build_from_tensors
from vgg_lab.checkpoints.converters.state_dict import group_by_module
from vgg_lab.checkpoints.exports import read_program
from vgg_lab.checkpoints.migrations import migrate_description
from vgg_lab.checkpoints.transfer import replace_classes
from vgg_lab.models.novelty import NoveltyDetector
from vgg_lab.models.vgg import VGG
from vgg_lab.runs.directory import RunDirectory
from vgg_lab.utils.errors import UserError, suggest_match

# Objects that training scripts save beside their tensors.
_IGNORED_CLASSES = [
    *("argparse.Namespace", "types.SimpleNamespace", "pathlib.PosixPath", "pathlib.WindowsPath"),
    *("numpy.dtype", "numpy.ndarray", "numpy.core.multiarray.scalar"),
    *("numpy._core.multiarray.scalar", "numpy.core.multiarray._reconstruct"),
    "numpy._core.multiarray._reconstruct",
    *("pathlib._local.PosixPath", "pathlib._local.WindowsPath"),  # as Python 3.13 pickles them
]


class _Placeholder:
    """Replaces each of those objects, so that none of their own code runs."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


@dataclass
class LoadedWeights:
    """A model and its file's metadata."""

    model: VGG
    trained_on: dict[str, Any] | None = None  # as `ImageDataModule.describe` gave it
    is_foreign: bool = False  # only then does `preprocessing=` apply


def load_model(
    weights: str | Path,
    preprocessing: str | Mapping[str, Any] | None = None,
    class_names: Sequence[str] | None = None,
    task: str | None = None,
) -> VGG:
    """Load a model, in eval mode. It takes float RGB from 0 to 1, whatever its origin.

    Args:
        weights: A run directory, a file, or a pretrained name such as "vgg16".
        preprocessing: The input that another library's weights expect: "torchvision", "caffe",
            "cifar10", "0-1" or "0-255", or a mapping with any of name, mean, std, bgr, size and
            resize.
        class_names: The classes to fine-tune for. The model gets a fresh last layer for them.
        task: The task of that layer: "multiclass", "multilabel" or "regression". By default it
            is that of the weights.
    """
    if task is not None and class_names is None:
        raise UserError(f"task={task!r} needs class_names, the names of the new outputs.")
    loaded = load_weights(weights, preprocessing)
    check_preprocessing_is_used(preprocessing, [loaded])
    model = (
        loaded.model if class_names is None else replace_classes(loaded.model, class_names, task)
    )
    model.trained_on = loaded.trained_on
    return model


def load_weights(
    weights: str | Path, preprocessing: str | Mapping[str, Any] | None = None
) -> LoadedWeights:
    """Like `load_model`, but with the description of the training data."""
    expected = None if preprocessing is None else foreign.parse_preprocessing(preprocessing)
    if isinstance(weights, str) and weights in pretrained.REMOTES:
        default = foreign.PREPROCESSING["torchvision"]
        return replace(
            _load_file(pretrained.fetch_pretrained(weights), default),
            is_foreign=expected == default,
        )
    return _load_file(find_file(weights), expected)


def check_preprocessing_is_used(preprocessing: object, models: list[LoadedWeights]) -> None:
    """Reject a `preprocessing=` that none of these models took."""
    if preprocessing is not None and not any(loaded.is_foreign for loaded in models):
        raise UserError(
            "These weights come with their own preprocessing. Leave out preprocessing=."
        )


def _load_file(file: Path, expected: ExpectedInput | None) -> LoadedWeights:
    if file.suffix == ".onnx":
        raise UserError(f"{file} can be given to predict and evaluate only. Here, name its run.")
    if file.suffix in keras_files.SUFFIXES:
        return LoadedWeights(foreign.from_keras(file, expected), is_foreign=True)
    if file.suffix == ".pt2":
        stored, state = read_program(file)
        return LoadedWeights(checkpoint.rebuild(stored, state, file), stored.get("data"))
    contents = _read_tensors(file)
    if description := contents.get(checkpoint.KEY):
        model = checkpoint.rebuild(description, checkpoint.get_model_state(contents), file)
        if contents.get("novelty"):
            model.novelty = NoveltyDetector(**contents["novelty"])
        return LoadedWeights(model, description.get("data"))
    state_dict = foreign.find_state_dict(contents, file)
    if description := getattr(state_dict, "_metadata", {}).get(checkpoint.KEY):  # our own export
        migrate_description(description, file)
        modules = list(group_by_module(state_dict, file).values())
        head = modules[-1]  # The export folded these into it.
        for key in ("logit_offsets", "output_shift"):
            head["bias"] = head["bias"] - torch.tensor(description[key] or 0.0)
        scale = torch.tensor(description["output_scale"] or [1.0])
        head["weight"], head["bias"] = head["weight"] / scale[:, None], head["bias"] / scale
        model = build_from_tensors(description, modules, file)
        return LoadedWeights(model, description.get("data"))
    return LoadedWeights(
        foreign.from_checkpoint(contents, state_dict, file, expected), is_foreign=True
    )


def find_file(weights: str | Path) -> Path:
    """Resolve a path to a file. In a run directory, that is best.ckpt, or else last.ckpt."""
    path = Path(weights).expanduser()
    if path.is_file():
        return path
    if not path.is_dir():
        raise UserError(
            f"weights: there is no {path}, and it is not a pretrained name "
            f"({', '.join(pretrained.REMOTES)}).{suggest_match(str(weights), pretrained.REMOTES)}"
        )
    run = RunDirectory(path)
    for file in (run.best_checkpoint, run.last_checkpoint, path / "model.safetensors"):
        if file.is_file():
            return file
    raise UserError(f"weights: {path} has no checkpoints/best.ckpt. Name one run, or a file.")


def _read_tensors(file: Path) -> dict[str, Any]:
    if file.suffix != ".safetensors":
        with torch.serialization.safe_globals([(_Placeholder, name) for name in _IGNORED_CLASSES]):
            return checkpoint.read_file(file)
    try:
        return safetensors.torch.load_file(file)
    except safetensors.SafetensorError as error:
        raise UserError(f"{file} is cut short or damaged: {error}") from None
