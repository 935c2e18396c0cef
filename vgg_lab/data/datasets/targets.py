"""Parsing the targets of `task=multilabel` and `task=regression`.

A layout's reader labels each image with a `RawTarget`, which passes through split lists and
metadata joins as a class name does. `decode_targets` then parses those of all splits by one rule.
"""

import ast
import contextlib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vgg_lab.data.split import Split, compute_strata, normalize_class_name
from vgg_lab.utils.errors import UserError

VECTOR_TASKS = ("multilabel", "regression")
DELIMITERS = "|;,"
MAX_TARGET_COUNT = 2**30  # images times labels, which are stored densely
_FLAGS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_MISSING_CELLS = ("", "na", "n/a", "nan", "null", "?")
_MISSING_TAGS = ("NA", "N/A", "NaN", "nan", "NULL", "null")  # as R, pandas and SQL write no tag
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+")


class TaskInferredError(UserError):
    """The labels are unambiguously those of `task`, so the data must be read again for it."""

    def __init__(self, message: str, task: str = "multilabel") -> None:
        super().__init__(f"{message} Set task={task}.")
        self.reason, self.task = message, task


class RawTarget(str):
    """The location of an image's targets, such as "labels.csv, line 3", with their cells."""

    cells: dict[str, Any]  # by column title; a tuple if the image has several rows

    def merge(self, other: "RawTarget") -> None:
        """Add the tags in another row of the same image."""
        for title, cell in self.cells.items() if other.cells != self.cells else ():
            self.cells[title] = (*(cell if isinstance(cell, tuple) else [cell]), other.cells[title])


def build_raw_targets(columns: Mapping[str, Sequence[Any]], locations: Iterable[str]) -> list[str]:
    """Return a `RawTarget` for each row of `columns`."""
    targets = [RawTarget(location) for location in locations]
    for target, *cells in zip(targets, *columns.values(), strict=True):
        target.cells = dict(zip(columns, cells, strict=True))
    return list(targets)


def is_unlabeled(label: str) -> bool:
    """Return whether a class name or all cells of a `RawTarget` are empty."""
    return (
        all(c in ("", None) for c in label.cells.values())
        if isinstance(label, RawTarget)
        else not label
    )


def decode_targets(splits: dict[str, Split], task: str | None) -> dict[str, Split]:
    """Return the splits with `targets` for `task`. Plain class names are parsed like cells."""
    if task not in VECTOR_TASKS or any(split.targets is not None for split in splits.values()):
        return splits
    raw_targets = {name: _get_raw_targets(split) for name, split in splits.items()}
    rows = [row for targets in raw_targets.values() for row in targets]
    for row in rows:
        row.cells = {title: _parse_list(row, cell) for title, cell in row.cells.items()}
    has_tags = task == "multilabel" and _has_tags(rows)
    decoded, delimiter = {}, _find_delimiter(rows)
    for name, split in splits.items():
        if has_tags:
            matrix, names, locations = _decode_tags(raw_targets[name], delimiter)
        else:
            (matrix, names), locations = _decode_columns(raw_targets[name], task), None
        targets = matrix[split.labels]
        decoded[name] = replace(
            split,
            labels=compute_strata(targets, task),
            class_names=names,
            targets=targets,
            task=task,
            tag_locations=locations,
        )
    return decoded


def parse_flag(cell: Any) -> bool | None:
    """Return the truth value of a cell such as 1, 0.0 or True, or None for any other cell."""
    return {0.0: False, 1.0: True}.get(_parse_number(_FLAGS.get(str(cell).lower(), cell)))


def _get_raw_targets(split: Split) -> list[RawTarget]:
    """Return what each of `split.class_names` stands for."""
    targets: list[Any] = list(split.class_names)
    for label, row in zip(*np.unique(split.labels, return_index=True), strict=True):
        if not isinstance(name := targets[label], RawTarget):
            # The tuple keeps a name such as "golden retriever" from being split at its spaces.
            (targets[label],) = build_raw_targets(
                {"target": [(name,)]}, [split.images.get_path(row)]
            )
    placeholder = targets[split.labels[0]]  # for a class without images
    return [target if isinstance(target, RawTarget) else placeholder for target in targets]


def _parse_list(row: RawTarget, cell: Any) -> Any:
    """Return a list for a cell such as "['a', 'b']" or Label Studio's {"choices": [...]}."""
    if isinstance(cell, tuple):
        return tuple(_parse_list(row, item) for item in cell)
    if isinstance(cell, str) and cell.startswith(("[", "{", "('", '("', "()")):
        try:  # NumPy prints no commas, and Python would join the adjacent strings.
            cell = ast.literal_eval(re.sub(r"""(?<=['"])\s+(?=['"])""", ",", cell))
            cell = sorted(cell) if isinstance(cell, set) else cell
            cell = list(cell) if isinstance(cell, tuple) else cell
        except (ValueError, SyntaxError, RecursionError):
            if not re.fullmatch(r"\[[^][]*\]", cell):
                raise UserError(f"{row}: {cell[:80]!r} is not a list.") from None
            cell = [
                item for item in re.split(r",\s*" if "," in cell else r"\s+", cell[1:-1]) if item
            ]
    if isinstance(cell, dict) and not isinstance(cell := cell.get("choices"), list):
        raise UserError(f"{row}: expected a list of labels, but the cell is a mapping.")
    return cell.tolist() if isinstance(cell, np.ndarray) else cell


def _has_tags(rows: list[RawTarget]) -> bool:
    """Return whether the cells name labels, as opposed to marking each label with 0 or 1."""
    if any(len(row.cells) > 1 for row in rows):
        return False
    cells = [cell for row in rows for cell in row.cells.values() if cell not in ("", None)]
    if all(isinstance(cell, list) for cell in cells):  # Multi-hot vectors have one length.
        is_vector = len({len(cell) for cell in cells}) == 1 and len(cells[0]) > 1
        return not (is_vector and all(_is_flag(value) for cell in cells for value in cell))
    return not all(map(_is_flag, cells))


def _is_flag(cell: Any) -> bool:
    is_missing = cell is None or str(cell).lower() in _MISSING_CELLS
    return is_missing or parse_flag(cell) is not None or _parse_number(cell) == -1


def _find_delimiter(rows: list[RawTarget]) -> str:
    """Return the first of `DELIMITERS` that occurs, or else a space if each image has one row."""
    cells = [cell for row in rows for cell in row.cells.values()]
    texts = {str(t) for c in cells for t in (c if isinstance(c, tuple) else [c]) if type(t) is str}
    default = "|" if any(isinstance(cell, tuple | list) for cell in cells) else " "
    return next((mark for mark in DELIMITERS if any(mark in text for text in texts)), default)


def _decode_tags(rows: list[RawTarget], delimiter: str) -> tuple[np.ndarray, list[str], dict]:
    """Return multi-hot rows, the sorted tags, and the first location of each tag."""

    def split_cell(cell: Any) -> list[str]:
        if isinstance(cell, tuple):
            return [tag for item in cell for tag in split_cell(item)]
        if cell is None or str(cell) in _MISSING_TAGS:
            return []
        items = cell if isinstance(cell, list) else str(cell).split(delimiter)
        return [tag for item in items if (tag := normalize_class_name(str(item)))]

    tags = [split_cell(*row.cells.values()) for row in rows]
    locations = {
        tag: str(row) for row, items in zip(rows[::-1], tags[::-1], strict=True) for tag in items
    }
    indices = {tag: index for index, tag in enumerate(sorted(locations))}
    spellings: dict[str, str] = {}
    for tag in indices:
        if len(tag) > 1 and (other := spellings.setdefault(tag.casefold(), tag)) != tag:
            raise UserError(
                f"{locations[tag]}: {tag!r} looks like {other!r} in {locations[other]}."
            )
    if len(rows) * len(indices) > MAX_TARGET_COUNT:
        raise UserError(
            f"{len(rows):,} images with {len(indices):,} distinct tags exceed the limit of "
            f"{MAX_TARGET_COUNT:,} targets. Check data.label_column, or remove rare tags."
        )
    matrix = np.zeros((len(rows), len(indices)), np.float32)
    for row, items in zip(matrix, tags, strict=True):
        row[[indices[tag] for tag in items]] = 1
    return matrix, list(indices), locations


def _decode_columns(rows: list[RawTarget], task: str) -> tuple[np.ndarray, list[str]]:
    """Return a value for each row and column. A list is one column for each of its items."""
    columns: dict[str, list[Any]] = {}
    for title in dict.fromkeys(title for row in rows for title in row.cells):
        cells: list[Any] = [row.cells.get(title) for row in rows]
        cells = [c[0] if isinstance(c, tuple) and len(set(map(str, c))) == 1 else c for c in cells]
        length = next((len(cell) for cell in cells if isinstance(cell, list)), None)
        for row, cell in zip(rows, cells, strict=True):
            if isinstance(cell, tuple):
                raise UserError(f"{row}: the image is listed again with another {title}.")
            if length is not None and not (isinstance(cell, list) and len(cell) == length):
                raise UserError(f"{row}: {title}={cell!r} is not a list of {length} values.")
        if length is None:
            columns[normalize_class_name(title)] = cells
        else:
            columns |= {str(index): [cell[index] for cell in cells] for index in range(length)}
    parse = _parse_measurements if task == "regression" else _parse_flags
    matrix = np.array([parse(rows, title, cells) for title, cells in columns.items()]).T
    if task == "multilabel" and (matrix == -1).any():
        if (matrix == 0).any():  # as CheXpert marks uncertain findings
            raise UserError(
                f"{rows[(matrix == -1).any(1).argmax()]}: -1 is ambiguous beside 0 and 1. "
                "Write 0 or 1, or leave the cell empty to mask it."
            )
        matrix[matrix == -1] = 0
    return matrix.astype(np.float32), list(columns)


def _parse_flags(rows: list[RawTarget], title: str, cells: list[Any]) -> list[float]:
    values = {}
    for cell in set(cells):
        if not _is_flag(cell):
            raise UserError(
                f"{rows[cells.index(cell)]}: {cell!r} in the column {title} is not 0 or 1."
            )
        flag = parse_flag(cell)
        values[cell] = _parse_number(cell) if flag is None else float(flag)
    return [values[cell] for cell in cells]


def _parse_measurements(rows: list[RawTarget], title: str, cells: list[Any]) -> list[float]:
    texts = [cell for cell in cells if isinstance(cell, str)]
    # "1,234" alone could be either a decimal comma or a thousands separator.
    has_decimal_commas = not any("." in text for text in texts) and any(
        "," in text and not _THOUSANDS.fullmatch(text) for text in texts
    )
    values = [_parse_number(str(c).replace(",", ".") if has_decimal_commas else c) for c in cells]
    for row, cell, value in zip(rows, cells, values, strict=True):
        if not abs(value) < 1e30:
            problem = "is missing" if cell in ("", None) else f"is {cell!r}, not a finite number"
            raise UserError(f"{row}: {title} {problem}. task=regression needs one in each row.")
    return values


def _parse_number(cell: Any) -> float:
    with contextlib.suppress(ValueError, TypeError):
        return float(cell)
    return math.nan
