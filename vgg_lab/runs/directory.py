"""The files of a run directory."""

import contextlib
import copy
import csv
import functools
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from filelock import FileLock, Timeout

from vgg_lab.utils.errors import UserError, format_names
from vgg_lab.utils.files import write_text

OUTPUT_PATH_VARIABLE = "VGG_LAB_OUTPUT_PATH_FILE"
# curves.csv has these before calibration, and result.json has them after it.
_CALIBRATED_METRICS = ("loss", "calibration_error")
_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# The suffixes and names of the files that commands write into a run directory.
_OUTPUT_SUFFIXES = (".csv", ".png", ".json", ".yaml", ".npy", ".npz", ".onnx", ".pt2", ".pth")
_OUTPUT_NAMES = ("run.log", "checkpoints", "train", "val", "test")


@dataclass(frozen=True)
class RunDirectory:
    """The output directory of one run of a command."""

    path: Path

    @property
    def last_checkpoint(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def best_checkpoint(self) -> Path:
        return self.path / "checkpoints" / "best.ckpt"

    @property
    def log_file(self) -> Path:
        return self.path / "run.log"

    @property
    def curves_file(self) -> Path:
        return self.path / "curves.csv"

    @property
    def is_used(self) -> bool:
        names = ("config.yaml", "result.json", "checkpoints")
        return any((self.path / name).exists() for name in names)

    def read_config(self) -> dict[str, Any]:
        """Return the resolved config as plain containers."""
        return copy.deepcopy({k: v for part in self._read_parts() for k, v in part.nested.items()})

    def read_flat_config(self) -> dict[str, Any]:
        """Return the config with dotted keys. Its lists are cached, so do not mutate them."""
        return {k: v for part in self._read_parts() for k, v in part.flat.items()}

    def _read_parts(self) -> list["_ConfigPart"]:
        try:
            text = (self.path / "config.yaml").read_bytes()
            # A sweep's runs share most top-level entries, and parsing dominates a report's time.
            can_split = b"&" not in text and b"#" not in text  # no anchors or manual edits
            parts = re.split(rb"(?<=\n)(?=\w+:)", text) if can_split else [text]
            return list(map(_parse_config_part, parts))
        except (OSError, yaml.YAMLError, TypeError, ValueError) as error:
            raise UserError(
                f"{self.path} is not a run directory: cannot read config.yaml ({error})"
            ) from None

    def write_config(self, config: Mapping[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True, default_flow_style=None)
        write_text(self.path / "config.yaml", text)

    def read_result(self) -> dict[str, Any]:
        file = self.path / "result.json"
        try:
            return dict(json.loads(file.read_bytes())) if file.exists() else {}
        except (ValueError, TypeError) as error:
            raise UserError(f"{file} is corrupt: {error}") from None

    def write_result(self, result: Mapping[str, Any]) -> None:
        text = json.dumps(_replace_non_finite(result), indent=2, ensure_ascii=False)
        write_text(self.path / "result.json", text + "\n")

    def update_result(self, **changes: Any) -> None:
        self.write_result(self.read_result() | changes)

    def read_curves(self) -> dict[str, list[tuple[float, float]]]:
        """Return each metric's (epoch, value) points."""
        curves: dict[str, list[tuple[float, float]]] = {}
        with contextlib.suppress(FileNotFoundError), self.curves_file.open(newline="") as file:
            for row in csv.DictReader(file):
                if row["value"]:  # A killed process can truncate the last row.
                    point = float(row["epoch"]), float(row["value"])
                    curves.setdefault(row["metric"], []).append(point)
        return curves

    def read_last_val_metrics(
        self, result: dict[str, Any], objective: str | None
    ) -> dict[str, Any]:
        """Return the `val` metrics of the last step, which checkpoint selection does not bias.

        Up to release 0.4.0, `val` in `result` was that of the best epoch. The metrics then come
        from curves.csv, without those that calibration changes unless one is the `objective`.
        """
        metrics, last_step = result.get("val") or {}, result.get("step")
        if "val_selected" in result or result.get("best_step", last_step) == last_step:
            return metrics
        curves = self.read_curves()
        return {name: metrics[name] for name in metrics if name == "count"} | {
            name: curves[f"val/{name}"][-1][1]
            for name in metrics
            if f"val/{name}" in curves and (name == objective or name not in _CALIBRATED_METRICS)
        }

    def lock(self) -> contextlib.AbstractContextManager[Any]:
        """Acquire the writer lock. Leaving the returned context, or the process, releases it."""
        self._check_no_foreign_files()
        try:
            return FileLock(self.path / ".lock").acquire(timeout=3)
        except Timeout:
            raise UserError(f"Another process is running in {self.path}") from None

    def _check_no_foreign_files(self) -> None:
        """Reject a directory that is not a run's and has files that a command could overwrite."""
        with contextlib.suppress(UserError):
            if "choices" in self.read_config():
                return
        conflicts = [
            file.name
            for file in sorted(self.path.glob("*"))
            if file.suffix.lower() in _OUTPUT_SUFFIXES
            or file.name.lower() in _OUTPUT_NAMES
            or (file.name == ".lock" and file.stat().st_size)
        ]
        if conflicts:
            raise UserError(
                f"{self.path} contains files that a run might overwrite: "
                f"{format_names(conflicts)}. Choose a new output directory."
            )

    def is_locked(self) -> bool:
        try:
            with FileLock(self.path / ".lock", timeout=0):
                return False
        except OSError:  # a timeout, or a read-only directory, whose state is unknown
            return True

    def discard_if_empty(self) -> None:
        """Remove the directory if it contains at most the lock file."""
        with contextlib.suppress(OSError):
            if set(os.listdir(self.path)) <= {".lock"} and self.path.resolve() != Path.cwd():
                (self.path / ".lock").unlink(missing_ok=True)
                self.path.rmdir()


class _ConfigPart(NamedTuple):
    nested: dict[str, Any]
    flat: dict[str, Any]


@functools.lru_cache(maxsize=1024)
def _parse_config_part(text: bytes) -> _ConfigPart:
    return _ConfigPart(nested := dict(yaml.load(text, _YAML_LOADER)), flatten_dict(nested))


def find_runs(root: Path) -> list[RunDirectory]:
    """Return the runs in or under `root`."""
    if not root.is_dir():
        raise UserError(f"There is no directory {root}")
    runs = []
    for directory, children, files in os.walk(root):
        children[:] = sorted(name for name in children if name != "checkpoints")
        if "result.json" in files and "config.yaml" in files:
            runs.append(RunDirectory(Path(directory)))
    return runs


def publish_output_directory(directory: Path) -> None:
    """Pass `directory` to `vgg_lab.run`, if that started this process (and not an ancestor)."""
    if file := os.environ.pop(OUTPUT_PATH_VARIABLE, None):
        Path(file).write_bytes(os.fsencode(directory.absolute()))


def flatten_dict(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested mappings into one dictionary with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= flatten_dict(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, Mapping):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
