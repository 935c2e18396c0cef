"""Label tables, as spreadsheets, Kaggle, fastai, Roboflow and the Hugging Face Hub write them."""

import contextlib
import logging
import os
import statistics
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from vgg_lab.data.datasets.arrays import find_pixel_columns, parse_pixels
from vgg_lab.data.datasets.group_columns import encode_ids, is_flag_column, is_id_title
from vgg_lab.data.datasets.labels import (
    DETECTION_HINT,
    MULTILABEL_HINT,
    LayoutConfig,
    MissingLabelsError,
    build_split,
    find_split_name,
    match_split_name,
    reject_measurements,
    reject_multilabel,
    select_images,
    strip_split_name,
    tokenize_name,
)
from vgg_lab.data.datasets.table_files import ImageFinder, is_image, read_rows
from vgg_lab.data.datasets.targets import (
    RawTarget,
    TaskInferredError,
    build_raw_targets,
    is_unlabeled,
    parse_flag,
)
from vgg_lab.data.images import FileImages
from vgg_lab.data.io.formats import reject_unsupported_files
from vgg_lab.data.listing import list_images, pack_strings
from vgg_lab.data.split import Split, normalize_class_name
from vgg_lab.utils.errors import UserError, format_names

log = logging.getLogger(__name__)

_LABEL_TITLES = ("label", "labels", "class", "class name", "category", "choice")
_FALLBACK_LABEL_TITLES = ("class id", "label id", "category id", "target")
# Titles that may denote labels, but are not selected without `data.label_column`.
_LABEL_LIKE_TITLES = (
    *"dx diagnosis finding findings disease pathology condition grade level stage".split(),
    *"breed species emotion defect outcome result status y".split(),
    "finding labels",
)
_SPLIT_TITLES = ("split", "set", "subset", "sub set", "partition", "usage")
_FER2013_SPLITS = {"publictest": "val", "privatetest": "test"}


def read_table(file: Path, config: LayoutConfig, default_split: str = "train") -> dict[str, Split]:
    """Return the splits of a table. Without a split column, every row is in `default_split`."""
    used_keys = ("image_column", "label_column", "split_column", "image_folder")
    config.reject_unused_keys(f"the table {file}", *used_keys)
    if not (directory := file.parent / Path(config.image_folder or "").expanduser()).is_dir():
        raise UserError(f"data.image_folder: {directory} is not a directory.")
    table = Table(file, ImageFinder(directory), config)
    if {"xmin", "x min", "bbox", "objects"} & set(table.titles) and config.label_column is None:
        raise UserError(f"{file} has boxes, which are detection labels. {DETECTION_HINT}")
    if pixel_columns := find_pixel_columns(table.header, table.columns):
        config.reject_unused_keys(f"the pixel values in {file}", "label_column", "split_column")
        splits = _read_pixel_rows(table, pixel_columns, default_split)
    else:
        splits = _read_path_rows(table, default_split)
    roles = table.titles_by_role | {"not used": [table.header[index] for index in table.columns]}
    log.info("Its columns: %s", "; ".join(f"{r}: {format_names(t)}" for r, t in roles.items() if t))
    return splits


def _read_path_rows(table: "Table", default_split: str) -> dict[str, Split]:
    """Read a table whose rows name image files."""
    file, lines, cells = table.file, table.line_numbers, table.pop_image_names()
    split_names, labels = table.pop_split_names(default_split), table.pop_labels()
    id_columns, has_splits, splits = table.pop_id_columns(), len(set(split_names)) > 1, {}
    for name in dict.fromkeys(split_names):
        rows = [row for row, split_name in enumerate(split_names) if split_name == name]
        if name == "test" and has_splits and all(is_unlabeled(labels[row]) for row in rows):
            log.info("The test rows of %s have no labels, so they are not evaluated.", file)
            continue
        paths = table.finder.resolve_paths(file, {cells[row]: lines[row] for row in rows}, name)
        first_rows: dict[str, int] = {}
        for row in rows:
            if not labels[row]:
                raise UserError(f"{file}, line {lines[row]}: {cells[row]} has no label.")
            label, first = labels[row], labels[first_rows.setdefault(paths[cells[row]], row)]
            if isinstance(first, RawTarget) and isinstance(label, RawTarget):
                if first is not label:
                    first.merge(label)
            elif first != label:
                raise UserError(
                    f"{file}, line {lines[row]}: {cells[row]} is listed again with another label. "
                    + MULTILABEL_HINT
                )
        images = FileImages(
            table.finder.directory, pack_strings(sorted_paths := sorted(first_rows))
        )
        rows = [first_rows[path] for path in sorted_paths]
        columns = {title: encode_ids(ids[row] for row in rows) for title, ids in id_columns.items()}
        origin = f"The {name} rows of the table {file}" if has_splits else f"The table {file}"
        splits[name] = build_split(images, [labels[row] for row in rows], origin, columns)
    return splits


def _read_pixel_rows(table: "Table", indices: list[int], default_split: str) -> dict[str, Split]:
    """Read a table whose rows hold pixel values, as FER2013 and Kaggle's MNIST do."""
    file, lines = table.file, table.line_numbers
    images = parse_pixels(file, lines, [table.pop_column(index, "pixels") for index in indices])
    split_names, labels = np.array(table.pop_split_names(default_split)), table.pop_labels()
    if "" in labels:
        raise UserError(f"{file}, line {lines[labels.index('')]} has no label.")
    id_columns = {title: encode_ids(ids) for title, ids in table.pop_id_columns().items()}
    split = build_split(images, labels, f"The pixel values in {file}", id_columns)
    split_names = split_names[split.images.names]
    return {n: select_images(split, split_names == n) for n in dict.fromkeys(split_names.tolist())}


def has_pixels(file: Path) -> bool:
    """Return whether a file is a table whose rows hold pixel values."""
    with contextlib.suppress(UserError):
        table = Table(file, ImageFinder(file.parent, []), preview=True)
        return bool(find_pixel_columns(table.header, table.columns))
    return False


def classify_table(file: Path, finder: ImageFinder, config: LayoutConfig) -> str:
    """Return what a table holds besides images and splits, judging by its first rows.

    Returns:
        "labels" if a title or a key names that column; else "ids" if it has ID columns; else
        "other" if it has any other column; else "none".
    """
    try:
        table = Table(file, finder, config, preview=True)
        if find_pixel_columns(table.header, table.columns):
            return "labels"
        table.pop_image_names()
        if table.find_label_columns():
            return "labels"
        if table.find_id_columns():
            return "ids"
        indices = table.columns.keys() - table.find_split_columns()
    except MissingLabelsError:  # it lacks the column that data.label_column names
        return "none"
    except UserError:  # `read_table` will report it
        return "other"
    return "other" if any(table.header[index] for index in indices) else "none"


def has_label_conflict(file: Path, finder: ImageFinder, directories: Sequence[Path]) -> bool:
    """Return whether a column such as "diagnosis" varies within a presumed class directory."""
    table = Table(file, finder)
    if not (image_columns := table.find_image_columns()):
        return False
    cells = table.pop_column(image_columns[0], "images")
    depth = len(directories[0].relative_to(finder.directory).parts)
    for index in table.find_columns_by_title(_LABEL_LIKE_TITLES):
        pairs = {
            (paths[0].split("/")[depth - 1], value)
            for cell, value in zip(cells, table.columns[index], strict=True)
            if len(paths := finder.find_paths(cell)) == 1 and paths[0].count("/") >= depth
        }
        if len(pairs) > len(dict(pairs)):
            return True
    return False


class Table:
    """A parsed table. `columns` holds the non-empty columns, by index, until they are popped."""

    def __init__(
        self,
        file: Path,
        finder: ImageFinder,
        config: LayoutConfig | None = None,
        preview: bool = False,
    ) -> None:
        self.file, self.finder, self.config = file, finder, config or LayoutConfig()
        rows = read_rows(file, preview)
        start = next((n for n, (_, cells) in enumerate(rows) if any(map(is_image, cells))), None)
        if start is None:  # the images are named by IDs, below a header
            start = next((n for n, (_, cells) in enumerate(rows) if _count_values(cells) > 1), 0)
            start += not (rows and any(map(finder.match_cell, rows[start][1])))
        # A caption may precede the header, and a row of units may follow it.
        header = max((cells for _, cells in rows[:start]), key=_count_values, default=[])
        if start > 1 and not preview:
            log.info("%s has %d rows above its data. Header: %s", file, start, format_names(header))
        rows = [row for row in rows[start:] if row[1] != header]
        if not rows:
            raise UserError(f"{file} has no rows. Expected rows such as: cats/1.jpg,cat")
        if _count_values(header) == 1 < len(rows[0][1]) - (header[0] == ""):
            header = []  # it was a caption
        self.line_numbers, self.has_header = [line for line, _ in rows], bool(header)
        width = len(header) or max(len(cells) for _, cells in rows)
        for line, cells in rows:
            if any(cells[width:]):
                raise UserError(
                    f"{file}, line {line} has more cells than the header's {width}. "
                    "Quote cells that contain commas."
                )
        self.header = header or [str(index + 1) for index in range(width)]
        self.titles = [" ".join(tokenize_name(name)) for name in self.header]
        columns = ([(cells[index:] or [""])[0] for _, cells in rows] for index in range(width))
        self.columns = {index: cells for index, cells in enumerate(columns) if any(cells)}
        requested = {str(name).lower() for name in self.config.get_label_columns()}
        indices = [index for index in range(width) if self.header[index].lower() in requested]
        if self.columns.keys() & indices:  # Beside other labels, an empty column is masked.
            self.columns |= {n: [""] * len(rows) for n in indices if n not in self.columns}
        self.titles_by_role: dict[str, list[str]] = {}

    def find_columns_by_title(self, titles: Collection[str]) -> list[int]:
        return [index for index in self.columns if self.titles[index] in titles]

    def find_image_columns(self) -> list[int]:
        indices = self._find_configured_column("image_column")
        if indices := indices or [n for n, cells in self.columns.items() if is_image(cells[0])][:1]:
            return indices
        indices = [n for n, cells in self.columns.items() if self.finder.is_image_column(cells)]
        return [n for n in indices if {"id", "image"} & set(self.titles[n].split())] or indices

    def find_label_columns(self) -> list[int]:
        return self._find_explicit_labels() or self.find_columns_by_title(_FALLBACK_LABEL_TITLES)

    def find_split_columns(self) -> list[int]:
        if self.config.split_column == "none":
            return []
        label_columns = self._find_explicit_labels()
        indices = self._find_configured_column("split_column")
        return indices or [n for n in self.columns if n not in label_columns and self._is_split(n)]

    def find_id_columns(self) -> list[int]:
        """Return the column that `data.group_column` names, or else all with an ID-like title."""
        if self.config.group_column in (None, "none"):
            indices = [index for index in self.columns if is_id_title(self.header[index])]
            return [n for n in indices if not is_flag_column(self.header[n], self.columns[n])]
        return self._match_column(self.config.group_column)

    def pop_column(self, index: int, role: str) -> list[str]:
        self.titles_by_role.setdefault(role, []).append(self.header[index])
        return self.columns.pop(index)

    def pop_id_columns(self) -> dict[str, list[str]]:
        indices = [] if self.config.group_column == "none" else self.find_id_columns()
        return {self.header[index]: self.pop_column(index, "IDs") for index in indices}

    def pop_image_names(self) -> list[str]:
        if indices := self.find_image_columns():
            return self.pop_column(self._require_single(indices, "image"), "images")
        reject_unsupported_files(self.file, [cells[0] for cells in self.columns.values()])
        directory = self.finder.directory
        if not self.finder.paths:
            listing = list_images(directory)
            reject_unsupported_files(directory, map(os.fsdecode, listing.other_paths[:1000]))
        hint = " If the images are elsewhere, set data.image_folder."
        raise UserError(
            f"{self.file} names no images under {directory.resolve()}. Expected rows such as: "
            f"cats/1.jpg,cat.{hint if self.config.image_folder is None else ''}"
        )

    def pop_split_names(self, default: str) -> list[str]:
        if not (indices := self.find_split_columns()):
            return [default] * len(self.line_numbers)
        index = self._require_single(indices, "split")
        flag_split, splits = find_split_name(self.header[index]), []
        for line, cell in zip(self.line_numbers, self.pop_column(index, "splits"), strict=True):
            split = match_split_name(cell) or _FER2013_SPLITS.get(cell.lower())
            if flag_split and (flag := parse_flag(cell)) is not None:  # as in fastai's is_valid
                split = flag_split if flag else "test" if flag_split == "train" else "train"
            if split is None:
                raise UserError(
                    f"{self.file}, line {line}: {cell!r} in the column {self.header[index]} is not "
                    "train, val or test. To ignore that column, set data.split_column=none."
                )
            splits.append(split)
        return splits

    def pop_labels(self) -> list[str]:
        if self.config.has_vector_targets:
            return self._pop_targets()
        indices = self.find_label_columns()
        if not indices and self.file.name == "val_annotations.txt":  # Tiny-ImageNet's, with boxes
            indices = [1]
        if not indices:
            # A column without a title is the index that pandas writes.
            indices = [index for index in self.columns if self.header[index]] or list(self.columns)
            id_columns = self.find_id_columns()
            value_columns = [index for index in indices if index not in id_columns]
            if self.config.group_column not in (None, "none"):
                indices = value_columns
            if not indices:
                raise MissingLabelsError(f"{self.file} has no label column.")
            if (
                len(value_columns) > 1
                and self.has_header
                and all(map(self._has_flags, value_columns))
            ):
                return self._pop_one_hot_labels(value_columns)
        index = self._require_single(indices, "label")
        labels = list(map(normalize_class_name, self.pop_column(index, "labels")))
        is_explicit, task = bool(self.config.label_column), self.config.task
        reject_measurements(self.file, self.header[index], labels, task, is_explicit)
        # An explicit column of combinations was one class per value before `task=` existed.
        if task is None and not is_explicit:
            reject_multilabel(self.file, set(labels))
        return labels

    def _pop_targets(self) -> list[str]:
        indices, is_multilabel = self.find_label_columns(), self.config.task == "multilabel"
        if not indices:
            titled = [index for index in self.columns if self.header[index]] or list(self.columns)
            indices = [index for index in titled if index not in self.find_id_columns()]
            indices = (is_multilabel and self.find_columns_by_title(("tags", "tag"))) or indices
            if not indices:
                raise MissingLabelsError(f"{self.file} has no label column.")
        are_flags = is_multilabel and all(map(self._has_flags, indices))
        if len(indices) > 1 and not (self.config.label_column or are_flags):
            titles = format_names([self.header[index] for index in indices], 30)
            raise UserError(
                f"{self.file}: cannot determine which columns have the targets. Set "
                f"data.label_column to one of these, or to a list such as '[a,b]': {titles}"
            )
        if len({self.header[index] for index in indices}) < len(indices):
            raise UserError(f"{self.file}: two label columns have the same title.")
        columns = {self.header[index]: self.pop_column(index, "labels") for index in indices}
        return build_raw_targets(columns, (f"{self.file}, line {n}" for n in self.line_numbers))

    def _has_flags(self, index: int) -> bool:
        """Return whether a column's most frequent value is 0, 1 or CelebA's -1."""
        cell = statistics.mode([cell for cell in self.columns[index] if cell] or ["0"])
        return parse_flag(cell.removeprefix("-")) is not None

    def _pop_one_hot_labels(self, indices: list[int]) -> list[str]:
        classes, labels = [normalize_class_name(self.header[index]) for index in indices], []
        columns = [self.pop_column(index, "labels") for index in indices]
        for line, *cells in zip(self.line_numbers, *columns, strict=True):
            if None in (flags := list(map(parse_flag, cells))):
                raise UserError(
                    f"{self.file}, line {line}: {cells[flags.index(None)]!r} is not 0 or 1. "
                    "If the columns are not one-hot labels, set data.label_column. "
                    + MULTILABEL_HINT
                )
            if len(names := [name for name, flag in zip(classes, flags, strict=True) if flag]) > 1:
                raise TaskInferredError(f"{self.file}, line {line} marks {format_names(names)}.")
            labels.append("".join(names))
        return labels

    def _is_split(self, index: int) -> bool:
        """Return whether a column's title or cells denote splits. "train" alone may be a class."""
        title, cells = self.titles[index], set(self.columns[index])
        affix, has_other_columns = strip_split_name(title), len(self.columns) > 1
        has_flags = bool(find_split_name(title)) and any(parse_flag(c) is not None for c in cells)
        has_labels = bool(self.find_columns_by_title(_LABEL_TITLES))
        is_class = title == "train" and has_other_columns and not has_labels
        split_names = set(map(match_split_name, cells))
        return (
            title in _SPLIT_TITLES
            or "split" in affix.split()
            or (has_flags and affix in ("", "is") and not is_class)
            or len(split_names - {None}) > 1
            or (None not in split_names and has_other_columns)
        )

    def _match_column(self, name: object) -> list[int]:
        """Return the columns with the title `name`, or else the one with that 1-based index."""
        indices = [n for n in self.columns if self.header[n].lower() == str(name).lower()]
        return indices or [index for index in self.columns if index + 1 == name]

    def _find_explicit_labels(self) -> list[int]:
        indices = self._find_configured_column("label_column")
        return indices or self.find_columns_by_title(_LABEL_TITLES)

    def _find_configured_column(self, key: str) -> list[int]:
        if (name := getattr(self.config, key)) is None:
            return []
        names = self.config.get_label_columns() if key == "label_column" else [name]
        if all(matches := list(map(self._match_column, names))):
            return [index for indices in matches for index in indices]
        error_type = MissingLabelsError if key == "label_column" else UserError
        titles = format_names([self.header[index] for index in self.columns], 30)
        raise error_type(f"data.{key}={name} is not among these columns of {self.file}: {titles}")

    def _require_single(self, indices: list[int], role: str) -> int:
        if len(indices) > 1:
            titles = format_names([self.header[index] for index in indices], 30)
            raise UserError(
                f"{self.file}: cannot determine which column has the {role}s. "
                f"Set data.{role}_column to one of: {titles}"
            )
        return indices[0]


def _count_values(cells: list[str]) -> int:
    return sum(map(bool, cells))
