"""Parsing the files in which datasets publish their splits: text, tables, JSON and MATLAB."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from vgg_lab.data.datasets.auxiliary_files import TABLE_SUFFIXES
from vgg_lab.data.datasets.labels import match_split_name, tokenize_name
from vgg_lab.data.datasets.table import Table
from vgg_lab.data.datasets.table_files import ImageFinder, has_image_names, is_image
from vgg_lab.data.reading import SUFFIXES
from vgg_lab.data.split import SPLIT_NAMES, normalize_class_name
from vgg_lab.utils.errors import UserError, format_names

IGNORE_LISTS_HINT = "To ignore split lists, set data.split_column=none."
TEXT_SUFFIXES = (".txt", ".lst", ".list")
_ROLES = SPLIT_NAMES | {"trainval": "trainval", "trn": "train", "tst": "test"}
_ROLES |= {"dev": "val", "holdout": "test"}
_COMPOUND_TOKEN = re.compile(rf"({'|'.join(_ROLES)})(list|images|files|ids?|idx|split)")
_NAME_THEN_LABEL = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, SUFFIXES))}))[\s,;]+(.*)", re.I)
_DELIMITER = re.compile(r"[\s,;]+")
_MAX_MAT_BYTES = 64 << 20  # larger files hold features, not lists
_CELEBA_SPLITS = {"0": "train", "1": "val", "2": "test"}


@dataclass
class SplitList:
    """The images that one file puts in one split, as the file names them."""

    file: Path
    role: str  # train, val, test or trainval
    names: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)  # empty if the file has none
    has_inferred_labels: bool = False  # from a table's only other column


def parse_list_name(name: str) -> tuple[list[str], tuple[str, ...]]:
    """Return the splits that a name mentions, and its other tokens and numbers.

    "images_variant_train2" gives ["train"] and ("images", "variant", "2").
    """
    tokens: list[str] = []
    for token in tokenize_name(name):
        match = None if token in _ROLES else _COMPOUND_TOKEN.fullmatch(token)
        tokens += match.groups() if match else [token]
    roles = [_ROLES[token] for token in tokens if token in _ROLES]
    other_tokens = [token for token in tokens if token not in _ROLES]
    if not roles and "eval" in tokens and "partition" not in tokens:
        roles, other_tokens = ["val"], [token for token in tokens if token != "eval"]
    roles = ["trainval"] if roles == ["train", "val"] else roles
    return roles, (*other_tokens, *re.findall(r"\d+", name))


def parse_roles(name: str) -> list[str]:
    """Return the splits that a name mentions."""
    return parse_list_name(name)[0]


def is_partition_name(file: Path) -> bool:
    """Return whether a name such as train_test_split.txt suggests one file for all splits."""
    roles, tokens = parse_list_name(file.stem)
    return len(roles) > 1 or (not roles and bool({"split", "splits", "partition"} & set(tokens)))


def read_split_file(file: Path, finder: ImageFinder) -> list[SplitList]:
    """Return the lists in a file, or none if it is not a list of images."""
    roles, suffix = parse_roles(file.stem), file.suffix.lower()
    role = roles[0] if len(roles) == 1 else None
    if suffix == ".mat":
        return _read_mat(file, role, finder)
    is_list_name = role is not None or is_partition_name(file)
    if suffix == ".json" and is_list_name and (lists := _read_json(file, role)):
        return lists
    if suffix in TEXT_SUFFIXES or (suffix == ".csv" and _has_one_column(file)):
        if not is_list_name:
            return []
        names, values = _read_lines(file, finder)
        if role is None:
            return _assign_splits(file, _resolve_image_ids(file, names), values, finder)
        return [SplitList(file, role, names, values)]
    if suffix in TABLE_SUFFIXES and has_image_names(file, finder):
        is_list = is_list_name or Table(file, finder, preview=True).find_split_columns()
        return _read_table(file, role, finder) if is_list else []
    return []


def read_mat_labels(files: Iterable[Path], finder: ImageFinder) -> dict[str, str]:
    """Return labels by path from a MATLAB vector with one entry for each image, in name order."""
    for file in files:
        if file.suffix.lower() == ".mat" and "label" in file.stem.lower():
            for array in _load_mat(file).values():
                if array.dtype.kind in "iuf" and array.size == len(finder.paths):
                    labels = (f"{label:g}" for label in array.ravel().tolist())
                    return dict(zip(finder.paths, labels, strict=True))
    return {}


def _read_text(file: Path) -> str:
    """Return the text of a list. Names that are not UTF-8 keep their bytes, as paths do."""
    return file.read_text(encoding="utf-8-sig", errors="surrogateescape")


def _has_one_column(file: Path) -> bool:
    with file.open("rb") as stream:
        return not re.search(rb"[,;\t|]", stream.read(4096))


def _read_lines(file: Path, finder: ImageFinder) -> tuple[list[str], list[str]]:
    """Return each line's image name and the text beside it. Either may contain spaces."""
    names: list[str] = []
    values = []
    for line in map(str.strip, _read_text(file).replace('"', "").splitlines()):
        if not line.strip(",;") or line.startswith("#"):
            continue
        name, value = line, ""
        if match := _NAME_THEN_LABEL.fullmatch(line):
            name, value = match.groups()
        elif len(cells := _DELIMITER.split(line, maxsplit=1)) > 1 and not finder.find_paths(line):
            name, value = cells[::-1] if is_image(line) and finder.find_paths(cells[1]) else cells
            name, value = (line, "") if is_image(value) else (name, value)
        if names or re.search(r"[\d/.]", name) or finder.find_paths(name):  # else it is a header
            names.append(name)
            values.append(normalize_class_name(value.strip(",;")))
    return names, values


def _resolve_image_ids(file: Path, ids: list[str]) -> list[str]:
    """Return the paths for IDs that a file beside this one defines, as CUB's images.txt does."""
    for index_file in sorted(file.parent.glob("*.txt")):
        if index_file != file and {"images", "image", "files"} & {*tokenize_name(index_file.stem)}:
            rows = (line.strip().split(maxsplit=1) for line in _read_text(index_file).splitlines())
            paths = {row[0]: row[1] for row in rows if len(row) == 2 and is_image(row[1])}
            if ids and ids[0] in paths:
                return [paths.get(image_id, image_id) for image_id in ids]
    return ids


def _assign_splits(
    file: Path,
    names: Sequence[str],
    values: Sequence[str],
    finder: ImageFinder,
    title: str = "",
    labels: Sequence[str] = (),
) -> list[SplitList]:
    """Return the lists of a file that gives each image its split, as a name or a number."""
    if not any(map(finder.find_paths, names)):
        return []
    splits = {value: match_split_name(value) for value in set(values)}
    roles = parse_roles(title) or parse_roles(file.stem)
    if splits.keys() == _CELEBA_SPLITS.keys():
        splits = dict(_CELEBA_SPLITS)
    elif splits.keys() == {"0", "1"} and roles:  # 1 is the split that is named first
        splits = {"1": roles[0], "0": [*roles, "test" if roles[0] == "train" else "train"][1]}
    if unknown := sorted(repr(value) for value, role in splits.items() if role is None):
        raise UserError(
            f"{file} assigns images to splits, but {format_names(unknown)} is not train, val or "
            f"test. {IGNORE_LISTS_HINT}"
        )
    lists: dict[str, SplitList] = {}
    for index, value in enumerate(values):
        role = str(splits[value])
        entry = lists.setdefault(role, SplitList(file, role))
        entry.names.append(names[index])
        entry.labels += labels[index : index + 1]
    return list(lists.values())


def _read_table(file: Path, role: str | None, finder: ImageFinder) -> list[SplitList]:
    table = Table(file, finder)
    names, label_columns = table.pop_image_names(), table.find_label_columns()
    id_columns = table.find_id_columns()
    other_columns = [n for n in table.columns if table.header[n] and n not in id_columns]
    indices = label_columns or (other_columns if role else [])
    labels = list(map(normalize_class_name, table.columns[indices[0]])) if len(indices) == 1 else []
    if role is not None:
        return [SplitList(file, role, names, labels, table.has_header and not label_columns)]
    if len(indices := table.find_split_columns() or other_columns) != 1:
        raise UserError(f"{file} has {len(indices)} split columns, not 1. {IGNORE_LISTS_HINT}")
    title, values = table.header[indices[0]], table.columns[indices[0]]
    values = [{"true": "1", "false": "0"}.get(value.lower(), value) for value in values]
    return _assign_splits(file, names, values, finder, title, labels)


def _read_json(file: Path, role: str | None) -> list[SplitList]:
    """Read {"train": [...], "test": [...]}, or one split's array or {class: [...]}."""
    try:
        document = json.loads(_read_text(file))
    except ValueError as error:
        raise UserError(f"Cannot read the split list {file}: {error}") from None
    arrays: dict[str, Any] = {}
    if role is not None:
        if isinstance(document, dict):
            document = [x for items in document.values() if isinstance(items, list) for x in items]
        arrays = {role: document}
    elif isinstance(document, dict):
        roles = {key: parse_roles(key) for key in document}
        arrays = {roles[key][0]: document[key] for key in document if len(roles[key]) == 1}
    lists = []
    for name, items in arrays.items():
        if not (isinstance(items, list) and items):
            continue
        if all(isinstance(item, str | int) for item in items):
            lists.append(SplitList(file, name, list(map(str, items))))
        elif all(isinstance(item, list) and len(item) > 1 for item in items):  # [path, 3, "name"]
            labels = [normalize_class_name(str(item[-1])) for item in items]
            lists.append(SplitList(file, name, [str(item[0]) for item in items], labels))
    return lists


def _read_mat(file: Path, role: str | None, finder: ImageFinder) -> list[SplitList]:
    """Read one split's cell array of names, or a vector of 1-based indices for each split."""
    if role is None and not re.search("split|set|partition", file.stem.lower()):
        return []
    lists: dict[str, SplitList] = {}
    for key, array in sorted(_load_mat(file).items()):
        roles = parse_roles(key)
        if role is not None and array.dtype.kind in "OU":
            names = [str(item).strip() for item in array.ravel()]
            if names and is_image(names[0]):
                return [SplitList(file, role, names)]
        elif len(roles) == 1 and array.dtype.kind in "iuf" and array.ndim <= 1:
            names = [
                finder.paths[number - 1] if 1 <= number <= len(finder.paths) else f"image {number}"
                for number in array.astype(int).ravel().tolist()
            ]
            lists.setdefault(roles[0], SplitList(file, roles[0], names))
    return list(lists.values())


def _load_mat(file: Path) -> dict[str, np.ndarray]:
    from scipy.io import loadmat  # a slow import, which few datasets need

    if file.stat().st_size > _MAX_MAT_BYTES:
        return {}
    try:
        variables = loadmat(file, squeeze_me=True)
    except Exception as error:  # scipy raises many exception types
        raise UserError(f"Cannot read {file} as MATLAB: {error}. {IGNORE_LISTS_HINT}") from None
    return {key: np.asarray(value) for key, value in variables.items() if key[:2] != "__"}
