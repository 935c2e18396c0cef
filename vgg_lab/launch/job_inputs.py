"""The inputs of a training run that its config refers to: data, user modules and weights."""

import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vgg_lab.checkpoints import pretrained
from vgg_lab.checkpoints.format import read_file
from vgg_lab.checkpoints.loading import find_file
from vgg_lab.checkpoints.migrations import KEY
from vgg_lab.config.base import as_list
from vgg_lab.config.train import TrainConfig
from vgg_lab.data.splits.dataset_splits import DataSplits
from vgg_lab.runs.directory import RunDirectory
from vgg_lab.utils.errors import UserError

log = logging.getLogger(__name__)

_INPUT_NAMES = {
    "data": "the data (images, labels, splits or groups)",
    "modules": "the source of your Python modules",
    "weights": "the file in weights=",
    "teacher": "the file in teacher=",
}


def fingerprint_inputs(
    config: TrainConfig, dataset: DataSplits, modules_fingerprint: str | None
) -> dict[str, Any]:
    """Return a hash for each input that the run has, as `inputs` in result.json stores them."""
    fingerprints = {
        "data": _fingerprint_data(dataset),
        "modules": modules_fingerprint,
        "weights": _fingerprint_weights(as_list(config.weights)),
        "teacher": _fingerprint_weights(as_list(config.teacher)),
    }
    return {name: value for name, value in fingerprints.items() if value}


def merge_resumed_inputs(stored: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `inputs` of a resumed run. `history` hashes those of its previous segments."""
    # A resumed run does not read its initial weights again.
    current = {name: value for name, value in current.items() if name != "weights"}
    merged = {**stored, **current}
    # Up to release 0.4.0 nothing is stored, so the modules of previous segments are unknown.
    if _find_changed_inputs(stored, current) or (not stored and "modules" in current):
        merged["history"] = hashlib.sha256(repr(stored).encode()).hexdigest()[:16]
    return merged


def check_inputs_unchanged(
    run_directory: RunDirectory, current: Mapping[str, Any], dataset: DataSplits
) -> None:
    """Reject a sweep's job whose directory holds a run on other data, modules or weights."""
    if stored := run_directory.read_result().get("inputs"):
        changed = _find_changed_inputs(stored, current)
    else:  # Up to release 0.4.0, a run recorded only its training images.
        file = next(
            filter(Path.exists, (run_directory.best_checkpoint, run_directory.last_checkpoint)),
            None,
        )
        description = read_file(file)[KEY]["data"] if file else None
        changed = ["data"] if description and not dataset.is_unchanged(description) else []
        if "modules" in current:
            log.warning(
                "Job %s is from a release that did not record your Python modules, so changes to "
                "them cannot be detected.",
                run_directory.path.name,
            )
    if changed:
        raise UserError(
            f"Since {run_directory.path} was trained, there were changes to "
            f"{' and '.join(_INPUT_NAMES[name] for name in changed)}. Use a new hydra.sweep.dir, "
            "or delete that directory to run the job again."
        )


def _find_changed_inputs(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    return [name for name in current if name in stored and stored[name] != current[name]]


def _fingerprint_data(dataset: DataSplits) -> str:
    """Hash the splits before anything is held out, so that all folds and seeds agree."""
    digest = hashlib.sha256()
    for name in ("train", "val", "test"):
        if name in dataset.source_splits:
            split = dataset.get_original(name)
            digest.update(repr((name, split.class_names, split.compute_checksum())).encode())
            if split.groups is not None:
                digest.update(repr(split.groups.tolist()).encode())
    return digest.hexdigest()[:16]


def _fingerprint_weights(names: list[str]) -> str | None:
    """Hash the files behind `names`. Return None for pretrained names and for deleted files."""
    try:
        files = [find_file(name) for name in names if name not in pretrained.REMOTES]
    except UserError:
        return None
    digests = []
    for file in files:
        with file.open("rb") as stream:
            digests.append(hashlib.file_digest(stream, "sha256").hexdigest()[:16])
    return ",".join(digests) or None
