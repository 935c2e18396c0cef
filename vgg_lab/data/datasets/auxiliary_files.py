"""Finding the tables and lists beside a dataset's images."""

import contextlib
import os
import re
from pathlib import Path

from vgg_lab.data.datasets.labels import find_split_name, match_split_name, tokenize_name
from vgg_lab.data.listing import has_images, is_ignored_name
from vgg_lab.data.reading import SUFFIXES

IMAGE_DIRECTORIES = ("images", "image", "img", "imgs", "jpegimages", "jpg")
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet")
_SUFFIXES = (*TABLE_SUFFIXES, ".txt", ".lst", ".list", ".mat", ".npy", ".npz", ".pkl", ".xlsx")
_METADATA_TOKENS = frozenset(
    """meta metadata label labels annotation annotations split splits list lists partition
    partitions sets imagesets devkit""".split()
)
_NEUTRAL_TOKENS = frozenset("train val test data image file files official".split())
_MAX_FILES_PER_SUFFIX = 200  # a directory with more has one per image
_MAX_SUBDIRECTORIES = 50  # a directory with more has one per class


def find_auxiliary_files(root: Path, depth: int = 2, metadata_only: bool = False) -> list[Path]:
    """Return the files that may be tables or lists, in `root` and in directories such as meta/.

    Args:
        root: The directory to search. Its directories of images are not entered.
        depth: The number of directory levels to descend.
        metadata_only: Whether to enter only directories with a name such as meta/ or splits/.
    """
    names_by_suffix: dict[str, list[str]] = {}
    directories = []
    with os.scandir(root) as scan:
        for entry in scan:
            if entry.is_dir():
                directories.append(Path(entry))
            elif entry.name.lower().endswith(_SUFFIXES) and not is_ignored_name(entry.name):
                names_by_suffix.setdefault(entry.name.rpartition(".")[2], []).append(entry.name)
    files = sorted(
        root / name
        for names in names_by_suffix.values()
        for name in names
        if len(names) <= _MAX_FILES_PER_SUFFIX
        or (not re.search(r"\d", name) and find_split_name(name))
        if not _is_sidecar(root / name)
    )
    search_all = not metadata_only and len(directories) <= _MAX_SUBDIRECTORIES
    for directory in sorted(d for d in directories if depth and not is_ignored_name(d.name)):
        if is_metadata_directory(directory) or (search_all and not has_images(directory)):
            files += find_auxiliary_files(directory, depth - 1)
    return files


def is_table_name(file: Path) -> bool:
    """Return whether a file's name suggests a table. Credits, for example, also list images."""
    suffix = file.suffix.lower()
    is_list = suffix == ".txt" and (bool(match_split_name(file.stem)) or file.stem == "labels")
    return (suffix in TABLE_SUFFIXES or is_list) and "submission" not in file.stem.lower()


def _is_sidecar(file: Path) -> bool:
    """Return whether a file describes one image, as train_1.txt beside train_1.jpg does."""
    has_digit = any(map(str.isdigit, file.stem))
    return has_digit and any(file.with_suffix(suffix).exists() for suffix in SUFFIXES)


def is_metadata_directory(directory: Path) -> bool:
    """Return whether a directory has a name such as meta/, labels/ or splits/."""
    # cub_split_files/ may be another dataset.
    tokens = set(tokenize_name(directory.name)) - _NEUTRAL_TOKENS
    return bool(tokens) and tokens <= _METADATA_TOKENS


def find_parent_files(root: Path) -> list[Path]:
    """Return the auxiliary files one level above `root`, as when `root` is DATASET/images."""
    with contextlib.suppress(OSError):  # the parent need not be readable
        return find_auxiliary_files(Path(os.path.abspath(root)).parent, metadata_only=True)
    return []
