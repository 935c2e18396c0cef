"""The package's config and cache directories, and atomic writes."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_PACKAGE_DIR = Path(__file__).resolve().parents[1]
# A wheel holds conf/ inside the package; a checkout holds it beside the package.
CONFIG_DIR = (_PACKAGE_DIR if (_PACKAGE_DIR / "conf").is_dir() else _PACKAGE_DIR.parent) / "conf"
_PARTIAL_SUFFIX = ".vgg_lab-part"  # no other program names its files like this


def get_cache_directory(name: str) -> Path:
    """Return a subdirectory of the cache, for files that can be downloaded or computed again."""
    override = os.environ.get("VGG_LAB_CACHE")
    root = Path(override or "~/.cache/vgg_lab").expanduser()
    if not override and not root.is_dir():  # Up to 0.4.0 this was the cache on every platform.
        import platformdirs  # Imported here, so that --help does not wait for it.

        root = platformdirs.user_cache_path("vgg_lab", appauthor=False)
    directory = root / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@contextlib.contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is complete and synced to disk."""
    partial_file = path.with_name(f".{path.name}.{os.getpid()}{_PARTIAL_SUFFIX}")
    try:
        with partial_file.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_file.replace(path)
    finally:
        partial_file.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Replace a text file atomically."""
    with open_atomically(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def remove_partial_writes(directory: Path) -> None:
    """Delete the temporary files of killed writers. The caller must be the only writer."""
    for partial_file in directory.glob(f".*{_PARTIAL_SUFFIX}"):
        partial_file.unlink()
