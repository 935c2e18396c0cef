"""Assigning `Split.groups` from `data.group_column`, `data.group_pattern` or by detection."""

import functools
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vgg_lab.data.datasets import LazySplits
from vgg_lab.data.datasets.auxiliary_files import is_table_name
from vgg_lab.data.datasets.group_columns import encode_ids, has_repeats, select_group_column
from vgg_lab.data.datasets.group_paths import detect_path_groups
from vgg_lab.data.datasets.labels import (
    LayoutConfig,
    add_id_columns,
    find_split_name,
    get_id_columns,
    tokenize_name,
)
from vgg_lab.data.datasets.table import Table
from vgg_lab.data.datasets.table_files import ImageFinder, get_absolute_paths, get_path_split
from vgg_lab.data.images import EncodedImages, FileImages
from vgg_lab.data.io import dicom
from vgg_lab.data.listing import pack_strings
from vgg_lab.data.split import Split
from vgg_lab.utils.errors import UserError, format_names

log = logging.getLogger(__name__)


def assign_groups(splits: dict[str, Split], config: LayoutConfig, root: Path) -> LazySplits:
    """Set `groups` of all splits by one rule, so that IDs are comparable, and return loaders."""
    ids, key, rule = _find_group_ids(splits, config, root)
    if ids is not None:
        if not len(valid_ids := ids[ids != b""]):
            raise UserError(f"{root}: {rule} gives no image a group ID.")
        example = valid_ids[0].decode(errors="replace")
        log.info(
            f"Groups from {rule}: {len(set(valid_ids.tolist())):,} IDs, such as {example}. "
            f"Each stays in one split; data.{key}=none disables this."
        )
        if missing_count := len(ids) - len(valid_ids):
            log.warning("%s images have no group ID. Each is its own group.", f"{missing_count:,}")
        offsets = np.cumsum([len(split) for split in splits.values()])[:-1]
        for split, split_ids in zip(splits.values(), np.split(ids, offsets), strict=True):
            split.groups = split_ids
    return {name: functools.partial(splits.__getitem__, name) for name in splits}


def join_metadata(
    splits: dict[str, Split], files: Sequence[Path], finder: ImageFinder, config: LayoutConfig
) -> dict[str, Split]:
    """Return the splits with the ID columns of the tables among `files`, joined on image paths."""
    if config.group_column == "none" or config.group_pattern not in (None, "none"):
        return splits
    columns: dict[str, dict[str, str]] = {}
    for file in filter(is_table_name, files):
        for title, ids_by_path in _read_id_columns(file, finder, config).items():
            columns.setdefault(title, {}).update(ids_by_path)
    joined = dict(splits)
    for name, split in splits.items():
        if columns and isinstance(split.images, FileImages):
            paths = get_absolute_paths(split.images.root, split.images.names)
            for title, ids_by_path in columns.items():
                ids = encode_ids(ids_by_path.get(path, "") for path in paths)
                if title not in get_id_columns(split) and np.any(ids != b""):
                    joined[name] = add_id_columns(joined[name], {title: ids})
    return joined


def _read_id_columns(file: Path, finder: ImageFinder, config: LayoutConfig) -> dict[str, dict]:
    """Return the ID columns of a metadata table, each as IDs by absolute image path."""
    config = LayoutConfig(group_column=config.group_column)
    try:
        if not Table(file, finder, config, preview=True).find_id_columns():
            return {}
    except UserError:  # not a table
        return {}
    table = Table(file, finder, config)
    # In a table of many more images than exist, the image column is the one that names most.
    image_columns = table.find_image_columns() or [
        index
        for index, cells in table.columns.items()
        if sum(bool(finder.match_cell(cell)) for cell in set(cells)) > len(finder.paths) / 2
    ]
    cells = table.pop_column(image_columns[0], "images") if image_columns else []
    if not cells or not (columns := table.pop_id_columns()):
        return {}
    split, paths = find_split_name(file.stem), get_absolute_paths(file.parent, cells)
    for row, cell in enumerate(cells):
        if not os.path.isfile(paths[row]) and (matches := finder.match_cell(cell)):
            preferred = [m for m in matches if split and get_path_split(m[0]) == split]
            if len(candidates := [path for _, path in preferred or matches]) > 1:
                raise UserError(
                    f"{file}, line {table.line_numbers[row]}: {cell!r} matches "
                    f"{format_names(candidates)}, so its {format_names(columns)} is ambiguous. "
                    "Write full paths in the table, or set data.group_column=none."
                )
            paths[row] = os.path.join(os.path.abspath(finder.directory), candidates[0])
    return {title: dict(zip(paths, ids, strict=True)) for title, ids in columns.items()}


def _find_group_ids(
    splits: dict[str, Split], config: LayoutConfig, root: Path
) -> tuple[np.ndarray | None, str, str]:
    """Return the IDs of all images or None, the config key that controls them, and their rule."""
    column, pattern = config.group_column, config.group_pattern
    if column not in (None, "none") and pattern not in (None, "none"):
        raise UserError("data.group_column and data.group_pattern both define groups. Set one.")
    has_paths = all(isinstance(split.images, EncodedImages) for split in splits.values())
    if pattern is not None and not has_paths:
        raise UserError(f"data.group_pattern has no effect: the images of {root} have no paths.")
    if pattern is not None and pattern != "none":
        return _match_pattern(splits, pattern), "group_pattern", "data.group_pattern"
    if column == "none":
        return None, "", ""
    columns, labels = _concatenate_columns(splits), _concatenate_labels(splits)
    if column in (None, "PatientID") and not any(map(has_repeats, columns.values())):
        columns |= _read_dicom_patient_ids(splits)
    if column is None:
        title = select_group_column(columns, labels, root)
    elif (title := next(iter(columns), None)) is None:
        raise UserError(
            f"data.group_column={column} is not a column of any table that names the images "
            f"of {root}." + " For IDs in paths, use data.group_pattern." * has_paths
        )
    if title is not None:
        return columns[title], "group_column", f"the column {title}"
    if pattern is not None or not has_paths:
        return None, "", ""
    split_names = np.repeat(pack_strings(list(splits)), [len(split) for split in splits.values()])
    ids = detect_path_groups(_concatenate_paths(splits), labels, split_names)
    return ids, "group_pattern", "the paths"


def _match_pattern(splits: dict[str, Split], pattern: str) -> np.ndarray:
    paths = [os.fsdecode(path) for path in _concatenate_paths(splits).tolist()]
    ids = [(match[1] or "") if match else "" for match in map(re.compile(pattern).search, paths)]
    if not any(ids):
        raise UserError(f"data.group_pattern={pattern} matches none of: {format_names(paths, 3)}")
    return pack_strings(ids)


def _read_dicom_patient_ids(splits: dict[str, Split]) -> dict[str, np.ndarray]:
    """Return the PatientID tag as a column, if the images are DICOM files."""
    ids = []
    for images in (split.images for split in splits.values()):
        suffixes = dicom.SUFFIXES
        if not isinstance(images, EncodedImages) or not images.get_path(0).lower().endswith(
            suffixes
        ):
            return {}
        for index in range(len(images.names)):
            try:
                ids.append(
                    dicom.read_header(images.get_file(index), ["PatientID"]).get("PatientID")
                )
            except UserError:  # pydicom is not installed
                raise
            except Exception:  # the file is reported when its pixels are read
                ids.append(None)
    return {"PatientID": encode_ids(ids)}


def _concatenate_paths(splits: dict[str, Split]) -> np.ndarray:
    return np.concatenate([split.images.names for split in splits.values()])


def _concatenate_labels(splits: dict[str, Split]) -> np.ndarray:
    """Return labels that are equal across splits where the class names are."""
    indices: dict[str, int] = {}
    labels = []
    for split in splits.values():
        mapping = np.array([indices.setdefault(name, len(indices)) for name in split.class_names])
        labels.append(mapping[split.labels])
    return np.concatenate(labels)


def _concatenate_columns(splits: dict[str, Split]) -> dict[str, np.ndarray]:
    """Return each ID column over all splits. "PatientID" and "patient_id" are one column."""
    columns: dict[str, np.ndarray] = {}
    titles: dict[tuple[str, ...], str] = {}
    start, image_count = 0, sum(map(len, splits.values()))
    for split in splits.values():
        for title, ids in get_id_columns(split).items():
            key = ("".join(tokenize_name(title)), *re.findall(r"\d+", title))
            title = titles.setdefault(key, title)
            column = columns.get(title, np.zeros(image_count, "S1"))
            columns[title] = column.astype(np.result_type(column, ids))
            columns[title][start : start + len(split)] = ids
        start += len(split)
    return columns
