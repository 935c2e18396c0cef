"""Cache directories for the contents of archives and shards, verified and deduplicated."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from vgg_lab.utils.files import get_cache_directory, write_text

log = logging.getLogger(__name__)

Stamp = list[list[Any]]  # each source file's path, size and change time


def get_cached_directory(
    files: Sequence[Path], cache_name: str, build: Callable[[Path], None], variant: str = "contents"
) -> Path:
    """Return the directory that `build` fills from `files`, building it if it is not intact.

    An entry is keyed by the files' contents, so a moved or touched file is not unpacked again.
    Entries whose files are missing or modified are deleted when another one is built.

    Args:
        files: The source files.
        cache_name: The cache's subdirectory.
        build: Writes into the empty directory that it receives.
        variant: Distinguishes several results from the same files.
    """
    cache_root, stamp = get_cache_directory(cache_name), _compute_stamp(files)
    with FileLock(cache_root / "lock"):
        entries = {path: _read_stamps(path) for path in cache_root.iterdir() if path.is_dir()}
        entry = next((path for path, stamps in entries.items() if stamp in stamps), None)
        if entry is None:
            entry = cache_root / _hash_contents(files)
            entry.mkdir(exist_ok=True)
            stamps = [stamp, *filter(_is_current, entries.get(entry, []))]
            write_text(entry / "sources.json", json.dumps(stamps))
        directory, manifest = entry / variant, entry / f"{variant}.json"
        if _is_intact(directory, manifest):
            return directory
        for path, stamps in entries.items():
            if path != entry and not any(map(_is_current, stamps)):
                shutil.rmtree(path, ignore_errors=True)
        reason = "again, because its cache is damaged" if manifest.exists() else "once"
        log.info("Unpacking %s into %s, %s", files[0], directory, reason)
        manifest.unlink(missing_ok=True)
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        try:
            build(directory)
        except BaseException:
            shutil.rmtree(directory, ignore_errors=True)
            raise
        write_text(manifest, json.dumps(_list_sizes(directory)))
    return directory


def _compute_stamp(files: Sequence[Path]) -> Stamp:
    return [[str(file.resolve()), file.stat().st_size, file.stat().st_ctime_ns] for file in files]


def _is_current(stamp: Stamp) -> bool:
    try:
        return _compute_stamp([Path(row[0]) for row in stamp]) == stamp
    except OSError:
        return False


def _read_stamps(entry: Path) -> list[Stamp]:
    with contextlib.suppress(OSError, ValueError):
        return json.loads((entry / "sources.json").read_bytes())
    return []


def _hash_contents(files: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:24]


def _list_sizes(directory: Path) -> dict[str, int]:
    start = len(str(directory)) + 1
    paths = (os.path.join(parent, n) for parent, _, names in os.walk(directory) for n in names)
    return {path[start:]: os.lstat(path).st_size for path in paths}


def _is_intact(directory: Path, manifest: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        sizes = json.loads(manifest.read_bytes())
        return directory.is_dir() and all(
            os.lstat(f"{directory}/{name}").st_size == size for name, size in sizes.items()
        )
    return False
