"""Labels in image paths: class directories, or parts of file names."""

import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from vgg_lab.data.datasets.auxiliary_files import IMAGE_DIRECTORIES, TABLE_SUFFIXES
from vgg_lab.data.datasets.group_columns import ENTITY_TOKENS
from vgg_lab.data.datasets.labels import (
    DETECTION_HINT,
    MissingLabelsError,
    build_split,
    match_split_name,
    tokenize_name,
)
from vgg_lab.data.datasets.masks import detect_masks
from vgg_lab.data.images import FileImages
from vgg_lab.data.io.formats import describe_formats
from vgg_lab.data.listing import Listing, list_images
from vgg_lab.data.split import Split, normalize_class_name
from vgg_lab.utils.errors import UserError, format_names

log = logging.getLogger(__name__)

_NAME_THEN_NUMBER = r"^([^\W\d]\D+?)[._ -]+\(?\d+\)?\.\w+$"  # cat.0.jpg, great_pyrenees_173.jpg
_CAMERA_TOKENS = {*"img image dsc dscn dscf pxl photo pic picture screenshot frame scan".split()}
_STORAGE_NAME = re.compile(r"(?i)(^|[ _-])(images?|imgs?|part|batch|shard|chunk)[ _-]?\d+$")


def read_class_tree(root: Path) -> Split:
    """Return a split in which each image's class is its top-level directory below `root`."""
    listing = _list_samples(root)
    root_count, other_files = int(listing.counts[0]), listing.other_paths
    if len(listing.paths) == root_count:
        contents = f"{root_count} images but no class directories" if root_count else "no images"
        summary = f" Its files are: {_summarize_suffixes(other_files)}." if len(other_files) else ""
        hint = None if root_count else describe_formats(map(os.fsdecode, other_files[:10_000]))
        hint = hint or f"Expected, for example, {root}/cats/1.jpg"
        raise UserError(f"{root} contains {contents}.{summary} {hint}")
    parts = [os.fsdecode(directory).split("/") for directory in listing.directories]
    indices = np.flatnonzero(listing.counts[1:]) + 1
    if {"train"} < set(map(match_split_name, {parts[index][1] for index in indices})) - {None}:
        raise UserError(f"{root} has splits inside its classes. Arrange it as {root}/train/CLASS/.")
    _reject_classes_inside_groups(root, [parts[index][:-1] for index in indices])
    if names := [os.fsdecode(path) for path in listing.paths[:root_count]]:
        log.warning("Skipping images in no class directory of %s: %s", root, format_names(names))
    if names := sorted({path[0] for path in parts[1:]} - {parts[index][0] for index in indices}):
        log.warning("Skipping directories without images in %s: %s", root, format_names(names))
    if len(other_files := other_files[np.char.find(other_files, b"/") >= 0]):
        log.info("Skipping non-image files in %s: %s", root, _summarize_suffixes(other_files))
    names = _get_class_names([listing.directories[index].rstrip(b"/") for index in indices])
    images, counts = FileImages(root, listing.paths[root_count:]), listing.counts[indices]
    return build_split(images, names, f"Class folders in {root}", counts=counts)


def read_file_names(root: Path, pattern: str | None) -> Split:
    """Return a split in which each image's class is group 1 of `pattern` in its relative path.

    Without `pattern`, the class is in a .cls file with the same stem, as in WebDataset, or
    else it is the text before the number in the file name.
    """
    listing, origin = _list_samples(root), f"File names in {root}"
    images, paths = FileImages(root, listing.paths), [os.fsdecode(path) for path in listing.paths]
    if pattern is not None:
        return build_split(images, match_label_pattern(root, paths, pattern), origin)
    other_files = set(map(os.fsdecode, listing.other_paths))
    stems = [os.path.splitext(path)[0] for path in paths]
    if all(f"{stem}.cls" in other_files for stem in stems):
        names = [normalize_class_name((root / f"{stem}.cls").read_bytes()) for stem in stems]
        return build_split(images, names, f"The .cls files in {root}")
    if all(f"{stem}.txt" in other_files or f"{stem}.xml" in other_files for stem in stems[:20]):
        raise UserError(f"Each image in {root} has a file of detection labels. {DETECTION_HINT}")
    if labels := parse_name_labels(paths):
        return build_split(images, labels, origin)
    # The labels may be in a spreadsheet, a MATLAB file or a malformed table.
    hint = describe_formats(sorted(other_files)[:10_000]) or ""
    if tables := [name for name in other_files if name.endswith(TABLE_SUFFIXES)]:
        hint = f"If {min(tables)} is that table, set data.root to it to see the error."
    raise MissingLabelsError(
        f"{root} has {len(paths):,} images, such as {paths[0]}, but no class directories and no "
        f"label table. If the file names contain labels, set data.label_pattern. {hint}".strip()
    )


def match_label_pattern(root: Path, paths: Sequence[str], pattern: str) -> list[str]:
    """Return the first group of `data.label_pattern` in each path."""
    labels = _match_labels(paths, pattern)
    if unmatched := [path for path, label in zip(paths, labels, strict=True) if not label]:
        raise (MissingLabelsError if len(unmatched) == len(paths) else UserError)(
            f"data.label_pattern={pattern} finds no label in {root} for: {format_names(unmatched)}"
        )
    return labels


def parse_name_labels(paths: Sequence[str]) -> list[str]:
    """Return the labels in names such as cat.0.jpg, or [] if the names have another form."""
    classes = set(labels := _match_labels(paths, _NAME_THEN_NUMBER))
    is_camera_name = any(_CAMERA_TOKENS.intersection(tokenize_name(name)) for name in classes)
    is_valid = "" not in classes and 2 <= len(classes) <= len(labels) / 2 and not is_camera_name
    return labels if is_valid else []


def parse_class_directories(paths: Sequence[str]) -> list[str]:
    """Return each path's class directory, or [] if the paths are not sorted into classes."""
    directories = [os.fsencode(path.rpartition("/")[0]) for path in paths]
    if not all(directories) or not are_class_names({path.split("/")[0] for path in paths}):
        return []
    return _get_class_names(directories)


def are_class_names(directories: Collection[str | Path]) -> bool:
    """Return whether sibling directories can be classes, unlike part_1/ and part_2/."""
    names = [os.path.basename(directory) for directory in directories]
    has_generic_name = any(name.lower() in IMAGE_DIRECTORIES for name in names)
    return len(names) > 1 and not has_generic_name and not all(map(_STORAGE_NAME.search, names))


def _get_class_names(directories: Sequence[bytes]) -> list[str]:
    """Return each directory's top level, or what follows an alphabetical index as in a/abbey."""
    if all(p[:1].isalpha() and p[1:3] == b"/" + p[:1] and p[3:4].isalpha() for p in directories):
        names = {path[2:].split(b"/")[0] for path in directories}
        if len(names) > len({name[:1] for name in names}):
            return [normalize_class_name(path[2:]) for path in directories]
    return [normalize_class_name(path.split(b"/")[0]) for path in directories]


def _reject_classes_inside_groups(root: Path, directories: Sequence[list[str]]) -> None:
    """Reject PATIENT/CLASS/IMAGE, where the patients would become the classes."""
    if not all(len(parts) == 2 for parts in directories):
        return
    outer, inner = ({parts[depth] for parts in directories} for depth in (0, 1))
    numbers = [int(name) for name in outer if name.isdecimal()]
    are_ids = (len(numbers) == len(outer) and max(numbers) > 2 * len(outer)) or all(
        re.search(r"\d", name) and {*ENTITY_TOKENS, "p"} & {*tokenize_name(name)} for name in outer
    )
    if are_ids and 1 < len(inner) < len(outer):
        raise UserError(
            f"The directories of {root}, such as {min(outer)}, look like IDs, with the classes "
            f"{format_names(sorted(inner))} inside. Add \"data.label_pattern='/(.*)/'\" to use "
            "those, or \"data.label_pattern='(.*?)/'\" to use the outer directories."
        )


def _list_samples(root: Path) -> Listing:
    """Return the listing of `root` without segmentation masks."""
    listing = list_images(root)
    if (is_mask := detect_masks(root, listing.paths)).any():
        example = os.fsdecode(listing.paths[is_mask][0])
        log.warning("Skipping %s masks in %s, such as %s.", f"{is_mask.sum():,}", root, example)
        return listing.select(~is_mask)
    return listing


def _match_labels(paths: Sequence[str], pattern: str) -> list[str]:
    matches = map(re.compile(pattern).search, paths)
    return [normalize_class_name(match[1] or "") if match else "" for match in matches]


def _summarize_suffixes(paths: np.ndarray) -> str:
    counts = Counter(os.path.splitext(os.fsdecode(path))[1] or "without suffix" for path in paths)
    return format_names([f"{count:,} {suffix}" for suffix, count in counts.most_common()])
