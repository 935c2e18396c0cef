"""The state files that a sweep's processes and `report` share."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from vgg_lab.utils.errors import UserError
from vgg_lab.utils.files import write_text

STATE_DIRECTORY = ".vgg_lab-sweep"


@dataclass(frozen=True)
class SweepDirectory:
    """The parent directory of a sweep's jobs. A job is identified by its overrides."""

    path: Path

    @property
    def rejection_marker(self) -> Path:
        """Created by a job that could not use its directory."""
        return self.path / STATE_DIRECTORY / "refused"

    @property
    def stop_marker(self) -> Path:
        """Tells a launcher's workers to start no more jobs."""
        return self.path / STATE_DIRECTORY / "stopping"

    def register_jobs(self, jobs: Mapping[tuple[str, ...], str]) -> None:
        """Record the planned jobs, each with a name to display until it has a directory."""
        multirun_file = self.path / "multirun.yaml"  # written by Hydra
        optuna_file = self.path / "optimization_results.yaml"
        if not (multirun_file.is_file() and b"vgg_lab." in multirun_file.read_bytes()):
            for file in filter(Path.exists, (multirun_file, optuna_file)):
                raise UserError(f"The sweep would overwrite {file}. Use a new hydra.sweep.dir.")
        (self.path / STATE_DIRECTORY).mkdir(parents=True, exist_ok=True)
        names = {self._get_job_file(overrides): name for overrides, name in jobs.items()}
        for stale_file in set((self.path / STATE_DIRECTORY).iterdir()) - set(names):
            stale_file.unlink(missing_ok=True)
        for file, name in names.items():
            if not file.exists():
                write_text(file, name)

    def assign_directory(self, overrides: Iterable[str], directory: Path) -> None:
        relative_path = os.path.relpath(directory.resolve(), self.path.resolve())
        write_text(self._get_job_file(overrides), relative_path)

    def list_job_directories(self) -> list[Path]:
        """Return the directory of each job of the latest command, started or not."""
        files = (self.path / STATE_DIRECTORY).glob("*.job")
        return sorted(self.path / file.read_text("utf-8") for file in files)

    def _get_job_file(self, overrides: Iterable[str]) -> Path:
        digest = hashlib.sha256(os.fsencode("\n".join(sorted(overrides)))).hexdigest()
        return self.path / STATE_DIRECTORY / f"{digest[:16]}.job"
