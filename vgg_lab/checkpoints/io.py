"""Lightning's checkpoint plugin, and the other writers of a run's checkpoint files."""

import filecmp
import io
import itertools
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from torch.utils._pytree import tree_map_only

from vgg_lab.checkpoints.format import read_file, write_file
from vgg_lab.checkpoints.migrations import KEY
from vgg_lab.runs.directory import RunDirectory
from vgg_lab.utils.errors import UserError, format_names
from vgg_lab.utils.files import open_atomically

_WEIGHTS_ONLY = (KEY, "state_dict", "epoch", "global_step", "pytorch-lightning_version", "schedule")
_TENSORS_ONLY = {KEY, "state_dict", "current_model_state"}


class AtomicCheckpointIO(TorchCheckpointIO):
    """Replaces a checkpoint atomically, propagates write errors, and loads no code.

    Args:
        loaded: The checkpoint to resume from, if it has been read already.
    """

    def __init__(self, loaded: dict[str, Any] | None = None) -> None:
        super().__init__()
        self._loaded = loaded

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        """`storage_options` may be a second path, which gets the weights without the optimizer."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        for key in checkpoint.keys() - _TENSORS_ONLY:
            checkpoint[key] = _make_loadable(key, checkpoint[key])
        if (
            storage_options
        ):  # It is written first, so that last.ckpt never refers to a missing file.
            write_weights(checkpoint, storage_options)
        write_file(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        loaded, self._loaded = self._loaded, None
        return loaded or read_file(Path(path))


def _make_loadable(key: str, value: Any) -> Any:
    """Return an entry of a checkpoint in a form that `weights_only=True` loads, or reject it."""
    value = tree_map_only(np.generic, lambda number: number.item(), value)
    if key != "optimizer_states":  # It is large, and only its learning rates can be NumPy's.
        torch.save(value, stream := io.BytesIO())
        stream.seek(0)
        if classes := torch.serialization.get_unsafe_globals_in_checkpoint(stream):
            if key == "hyper_parameters":  # Nothing reads them; config.yaml has the config.
                return {}
            raise UserError(
                f"The run could not be resumed, because its checkpoint's {key!r} holds Python "
                f"objects: {format_names(classes)}. Keep only tensors and plain values in a "
                "state_dict."
            )
    return value


def write_weights(checkpoint: dict[str, Any], file: Path) -> None:
    """Write a checkpoint without its optimizer and loop state, as for best.ckpt."""
    write_file({key: checkpoint[key] for key in _WEIGHTS_ONLY}, file)


def copy_best_checkpoint(run_directory: RunDirectory, stem: str) -> Path:
    """Copy best.ckpt to `stem`.ckpt, or to `stem`-2.ckpt and so on if that holds other weights."""
    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    for candidate in map(run_directory.best_checkpoint.with_stem, stems):
        if not candidate.exists():
            with (
                run_directory.best_checkpoint.open("rb") as source,
                open_atomically(candidate) as destination,
            ):
                shutil.copyfileobj(source, destination)
        if filecmp.cmp(run_directory.best_checkpoint, candidate, shallow=False):
            break
    return candidate
