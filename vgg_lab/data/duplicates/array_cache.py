"""Cached NumPy arrays. A missing or damaged file is a cache miss."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock

from vgg_lab.utils.files import get_cache_directory, open_atomically

MIN_CACHED_COUNT = 200  # images


@contextmanager
def lock_cache_file(key: int) -> Iterator[Path]:
    """Yield the file for `key` under a lock, so that only one rank computes its arrays."""
    file = get_cache_directory("contents") / f"{key:x}.npz"
    with FileLock(file.with_suffix(".lock")):
        yield file


def load_arrays(file: Path, names: list[str]) -> dict[str, np.ndarray] | None:
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
            if archive.zip is None or archive.zip.testzip():
                return None
            return {name: archive[name] for name in names}
    except (OSError, ValueError, EOFError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return None


def save_arrays(file: Path, arrays: dict[str, np.ndarray]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)  # It may have been purged meanwhile.
    with open_atomically(file) as stream:
        np.savez(stream, allow_pickle=False, **arrays)
