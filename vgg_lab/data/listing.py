"""Listing the images under a directory, with a cache and with paths packed into arrays."""

import contextlib
import glob
import hashlib
import os
import time
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from vgg_lab.data.reading import SUFFIXES
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.files import get_cache_directory, open_atomically

MIN_CACHED_FILE_COUNT = 10_000  # Fewer files are listed faster than a cache is validated.
_NPZ_ERRORS = (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile)
_CACHE_KEYS = ("paths", "others", "folders", "counts", "changed")  # for the fields of `Listing`
_IGNORED_NAMES = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}


@dataclass
class Listing:
    """Sorted paths relative to a root, as bytes, and their directories in the same order."""

    paths: np.ndarray
    other_paths: np.ndarray  # the files that are not images
    directories: np.ndarray
    counts: np.ndarray  # of the images directly in each directory
    change_times: np.ndarray  # each directory's last modification, in nanoseconds

    def select(self, mask: np.ndarray) -> "Listing":
        """Return the listing of the images for which `mask` is true."""
        directory_indices = np.repeat(np.arange(len(self.directories)), self.counts)[mask]
        counts = np.bincount(directory_indices, minlength=len(self.directories))
        return replace(self, paths=self.paths[mask], counts=counts)


def is_ignored_name(name: str) -> bool:
    """Return whether a name is hidden, or is that of an OS or tool metadata directory."""
    return name.startswith(".") or name in _IGNORED_NAMES


def list_entries(root: Path, directories: bool = True) -> list[Path]:
    """Return the subdirectories of `root`, or its files if `directories` is False."""
    return sorted(Path(entry) for entry in _scan(root) if entry.is_dir() == directories)


def list_file_names(root: Path, suffixes: tuple[str, ...]) -> list[str]:
    """Return the sorted names of the files directly in `root` that end in one of `suffixes`."""
    files = (entry for entry in _scan(root) if entry.name.lower().endswith(suffixes))
    return sorted(entry.name for entry in files if not entry.is_dir())


def has_images(root: Path, ancestors: frozenset[Path] = frozenset()) -> bool:
    """Return whether `root` contains an image at any depth. The search stops at the first."""
    return (real_path := root.resolve()) not in ancestors and any(
        has_images(Path(entry), ancestors | {real_path})
        if entry.is_dir()
        else entry.name.lower().endswith(SUFFIXES)
        for entry in _scan(root)
    )


def list_images(root: Path) -> Listing:
    """List the images at any depth. A large listing is cached until a directory changes."""
    key = hashlib.sha256(os.fsencode(f"{root.resolve()}{SUFFIXES}")).hexdigest()
    with contextlib.suppress(*_NPZ_ERRORS):
        with np.load(get_cache_directory("listings") / f"{key}.npz") as arrays:
            listing = Listing(*(arrays[name] for name in _CACHE_KEYS))
        current_times = [_get_change_time(root / os.fsdecode(d)) for d in listing.directories]
        if np.array_equal(current_times, listing.change_times):
            return listing
    start_time = time.time_ns()
    directories, change_times, paths, others = zip(*_walk(root, "", frozenset()), strict=True)
    counts = np.array([len(group) for group in paths])
    files = np.concatenate(paths), np.concatenate(others)
    listing = Listing(*files, np.array(directories), counts, np.array(change_times))
    # A directory that has just changed could change again with the same timestamp.
    if len(listing.paths) >= MIN_CACHED_FILE_COUNT and max(change_times) < start_time - 2e9:
        with (
            contextlib.suppress(OSError),
            open_atomically(get_cache_directory("listings") / f"{key}.npz") as file,
        ):
            np.savez(file, **dict(zip(_CACHE_KEYS, vars(listing).values(), strict=True)))
    return listing


def find_images(patterns: Sequence[str]) -> np.ndarray:
    """Expand files, directories and glob patterns to unique image paths, as bytes."""
    groups: list[np.ndarray] = []
    for pattern in map(os.path.expanduser, patterns):
        exists = os.path.exists(pattern)
        group_count = len(groups)
        for match in [pattern] if exists else sorted(glob.glob(pattern, recursive=True)):
            if os.path.isdir(match):
                prefix = os.fsencode(os.path.join(match, ""))
                groups.append(np.char.add(prefix, list_images(Path(match)).paths))
            elif exists or (match.lower().endswith(SUFFIXES) and "__MACOSX" not in match):
                groups.append(pack_strings([match]))
        if not any(group.size for group in groups[group_count:]):
            raise UserError(f"No images {'are in' if exists else 'match'} {pattern}")
    if not groups:
        raise UserError("No image paths were specified.")
    paths = np.concatenate(groups)
    return paths[np.sort(np.unique(paths, return_index=True)[1])]


def pack_strings(paths: Sequence[str]) -> np.ndarray:
    """Return strings as one bytes array, which forked workers read without copying it."""
    return np.array([os.fsencode(path) for path in paths], dtype=np.bytes_)


def _get_change_time(directory: Path) -> int:
    status = directory.stat()
    return max(status.st_mtime_ns, status.st_ctime_ns)  # tar and rsync restore mtime


def _scan(directory: Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(directory) as iterator:
        for entry in iterator:
            if is_ignored_name(entry.name):
                continue
            # A broken link to an image fails when it is read. Any other may be a class directory.
            is_image = entry.name.lower().endswith(SUFFIXES)
            if not is_image and entry.is_symlink() and not os.path.exists(entry):
                raise UserError(
                    f"{entry.path} is a link to {os.readlink(entry)}, which does not exist. "
                    "Repair or remove it."
                )
            yield entry


def _walk(
    directory: Path, prefix: str, ancestors: frozenset[Path]
) -> Iterator[tuple[bytes, int, np.ndarray, np.ndarray]]:
    if (real_path := directory.resolve()) in ancestors:
        return  # a symlink cycle
    change_time = _get_change_time(directory)
    images: list[str] = []
    others: list[str] = []
    children = []
    for entry in _scan(directory):
        if entry.is_dir():
            children.append(entry.name)
        else:
            is_image = entry.name.lower().endswith(SUFFIXES)
            (images if is_image else others).append(prefix + entry.name)
    yield os.fsencode(prefix), change_time, pack_strings(sorted(images)), pack_strings(others)
    for child in sorted(children):
        yield from _walk(directory / child, f"{prefix}{child}/", ancestors | {real_path})
