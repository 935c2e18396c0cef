"""Choosing among the split lists beside a dataset's images, and dividing the images by them."""

import logging
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vgg_lab.data.datasets import path_labels
from vgg_lab.data.datasets.group_columns import ENTITY_TOKENS
from vgg_lab.data.datasets.labels import (
    LayoutConfig,
    build_split,
    reject_measurements,
    select_images,
)
from vgg_lab.data.datasets.list_files import (
    IGNORE_LISTS_HINT,
    SplitList,
    is_partition_name,
    parse_list_name,
    parse_roles,
    read_mat_labels,
    read_split_file,
)
from vgg_lab.data.datasets.table_files import ImageFinder, get_absolute_paths, get_path_split
from vgg_lab.data.images import FileImages
from vgg_lab.data.listing import pack_strings
from vgg_lab.data.split import Split
from vgg_lab.utils.errors import UserError, format_names

log = logging.getLogger(__name__)

_OUTPUT_NAME = re.compile(
    r"(?i)submission|predict|result|(?<![a-z])(preds?|log|errors|scores)(?![a-z])"
)
# A pair of files with only these tokens beside "train" and "test" is a split list.
_LIST_TOKENS = frozenset(
    "list lists split splits set image images img files names id ids idx index indices".split()
)


@dataclass
class Partition:
    """One division of a dataset. Paths are relative to `root`."""

    root: Path
    files: list[Path]
    paths: dict[str, list[str]]  # by split
    labels: dict[str, str]  # by path, where the lists give them
    has_inferred_labels: bool

    def contains_all(self, paths: list[str]) -> bool:
        """Return whether all of `paths` are listed. Without "train", such lists divide nothing."""
        return len(set().union(*self.paths.values())) >= len(paths)

    def describe(self) -> str:
        return format_names([os.path.relpath(file, self.root) for file in self.files])


def find_partition(
    files: Sequence[Path],
    finder: ImageFinder,
    existing_splits: Collection[str] = (),
    optional_files: Sequence[Path] = (),
    *,
    allow_missing: bool = False,
) -> Partition | None:
    """Return the division that the split lists among `files` define, or None without any.

    Args:
        files: The files beside the images.
        finder: Finds the images that the lists name.
        existing_splits: The held-out splits that have a directory, to which their lists refer.
        optional_files: Additional files, which may belong to another dataset. They are used only
            if every image that they name exists.
        allow_missing: Whether a list may name images that `finder` lacks.
    """
    partitions = []
    for family in _group_files([*files, *optional_files]):
        roles = {role for file in family for role in parse_roles(file.stem)}
        if existing_splits and roles and roles <= {"train", "trainval", *existing_splits}:
            continue
        try:
            lists = [entry for file in family for entry in read_split_file(file, finder)]
            lists = [entry for entry in lists if entry.role not in existing_splits]
            if any(finder.find_paths(name) for entry in lists for name in entry.names):
                partitions.append(_resolve_lists(lists, finder, allow_missing))
            elif _is_split_list_name(family[0], roles):
                raise UserError(
                    f"{format_names(family)} look like split lists, but name no image in "
                    f"{finder.directory}. Expected one image per line. {IGNORE_LISTS_HINT}"
                )
        except (UserError, OSError):
            if family[0] not in optional_files:
                raise
    if existing_splits:
        partitions = [partition for partition in partitions if partition.paths.keys() - {"train"}]
    partitions = [p for p in partitions if "train" in p.paths or not p.contains_all(finder.paths)]
    return _choose_partition(partitions) if partitions else None


def find_sibling_lists(file: Path) -> list[Path]:
    """Return `file` with the other lists of its partition: train2.txt, val2.txt and test2.txt."""
    key = _get_family_key(file)
    return [other for other in sorted(file.parent.iterdir()) if _get_family_key(other) == key]


def read_partition(
    partition: Partition, finder: ImageFinder, auxiliary_files: Sequence[Path], config: LayoutConfig
) -> dict[str, Split]:
    """Return the splits of a dataset that has lists but no label table."""
    default_paths = [] if "train" in partition.paths else finder.paths
    paths = sorted(set(default_paths).union(*partition.paths.values()))
    prefix = posixpath.commonpath([posixpath.dirname(path) for path in paths])
    directory, names = partition.root / prefix, [path[len(prefix) :].lstrip("/") for path in paths]
    if config.label_pattern:
        labels = path_labels.match_label_pattern(directory, names, config.label_pattern)
    elif not (labels := _choose_labels(partition, paths, names)):
        mat_labels = read_mat_labels(auxiliary_files, finder)
        labels = [mat_labels[path] for path in paths if mat_labels]
    if not labels:
        raise UserError(
            f"The split lists {partition.describe()} in {partition.root} give no single label for "
            "each image, nor do the paths. Set data.root to a label table, or data.label_pattern."
        )
    if partition.labels and not config.label_pattern:
        reject_measurements(partition.files[0], "label", labels, config.task)
    _report_unlisted(len(finder.paths) - len(paths), partition)
    split = build_split(
        FileImages(directory, pack_strings(names)), labels, f"The images in {directory}"
    )
    return apply_partition({"train": split}, partition)


def apply_partition(splits: dict[str, Split], partition: Partition) -> dict[str, Split]:
    """Return `splits` with `train` divided according to the lists."""
    if "train" not in splits or not isinstance(images := splits["train"].images, FileImages):
        return splits
    paths, masks = get_absolute_paths(images.root, images.names), {}
    for name, members in partition.paths.items():
        absolute_paths = set(get_absolute_paths(partition.root, members))
        masks[name] = np.array([path in absolute_paths for path in paths])
    held_out = {name: mask for name, mask in masks.items() if name != "train" and mask.any()}
    if conflicts := held_out.keys() & splits.keys():
        raise UserError(
            f"{partition.root} has a {conflicts.pop()} split already, but {partition.describe()} "
            f"put training images in it. {IGNORE_LISTS_HINT}"
        )
    is_held_out = np.any([np.zeros(len(paths), bool), *held_out.values()], axis=0)
    is_train = masks.get("train", ~is_held_out)
    if not is_held_out.any() and (len(splits) > 1 or is_train.all()):
        log.info("The split lists %s hold out no labeled image.", partition.describe())
        return splits
    if not is_train.any():
        raise UserError(f"{partition.describe()} leave no image to train on. {IGNORE_LISTS_HINT}")
    _report_unlisted(int(np.count_nonzero(~is_train & ~is_held_out)), partition)
    masks = {"train": is_train, **held_out}
    counts = ", ".join(f"{np.count_nonzero(mask):,} {name}" for name, mask in masks.items())
    log.info("Split lists %s: %s images", partition.describe(), counts)
    return splits | {name: select_images(splits["train"], mask) for name, mask in masks.items()}


def _get_family_key(file: Path) -> tuple[Path, str, tuple[str, ...]]:
    """Return what the files of one partition share."""
    roles, tokens = parse_list_name(file.stem)
    return file.parent, file.suffix, tokens if len(roles) == 1 else ("", file.stem)


def _group_files(files: Sequence[Path]) -> list[list[Path]]:
    """Return the files of each partition. Of numbered partitions, only the first is kept."""
    families = defaultdict(list)
    for file in files:
        if not _OUTPUT_NAME.search(file.stem):
            families[_get_family_key(file)].append(file)
    series = defaultdict(list)
    for (directory, suffix, tokens), family in families.items():
        numbers = [int(token) for token in tokens if token.isdecimal()]
        other_tokens = tuple(token for token in tokens if not token.isdecimal())
        series[directory, suffix, other_tokens].append((numbers, family))
    selected = []
    for members in series.values():
        first, *others = (family for _, family in sorted(members))
        if others and len(first) > 1:
            names, others = format_names([file.name for file in first]), []
            hint = "For another, set data.root to its training list."
            log.info("%s is partition 1 of %d. %s", names, len(members), hint)
        selected += [first, *others]
    return sorted(selected, key=lambda family: family[0].suffix != ".txt")


def _is_split_list_name(file: Path, roles: set[str]) -> bool:
    tokens = {t for t in parse_list_name(file.stem)[1] if not t.isdecimal()} - _LIST_TOKENS
    is_generic = all(token.removesuffix("s") in ENTITY_TOKENS for token in tokens)
    return is_generic and (len(roles) > 1 or is_partition_name(file))


def _resolve_lists(lists: list[SplitList], finder: ImageFinder, allow_missing: bool) -> Partition:
    paths: dict[str, list[str]] = {}
    labels: dict[str, str] = {}
    for entry in lists:
        missing = []
        for index, name in enumerate(entry.names):
            if not (matches := finder.find_paths(name)):
                missing.append(name)
                continue
            in_split = (path for path in matches if get_path_split(path) == entry.role)
            if len(matches) > 1 and len(matches := list(in_split) or matches) > 1:
                raise UserError(
                    f"{entry.file}: {name!r} matches {format_names(matches)}. Write full paths in "
                    f"the list. {IGNORE_LISTS_HINT}"
                )
            paths.setdefault(entry.role, []).append(matches[0])
            label = entry.labels[index] if entry.labels else ""
            if label and labels.setdefault(matches[0], label) != label:
                raise UserError(f"{entry.file} lists {name} again with another label, {label}.")
        if missing and not allow_missing:
            raise UserError(
                f"The split list {entry.file} names {len(missing):,} images that are not in "
                f"{finder.directory}: {format_names(missing, 3)}. Add them, or remove their lines. "
                + IGNORE_LISTS_HINT
            )
    if (trainval := paths.pop("trainval", None)) and not {"train", "val"} <= paths.keys():
        val_paths = set(paths.get("val", ()))
        paths["train"] = [path for path in trainval if path not in val_paths]
    files = list(dict.fromkeys(entry.file for entry in lists))
    return Partition(finder.directory, files, paths, labels, lists[0].has_inferred_labels)


def _choose_partition(partitions: list[Partition]) -> Partition:
    """Return the partition that all agree on, with labels if any has them."""
    # Beside a complete partition, a file such as test_predictions.csv is not a split list.
    complete = [p for p in partitions if "train" in p.paths and len(p.paths) > 1] or partitions
    selected = next((partition for partition in complete if partition.labels), complete[0])
    members = {name: set(paths) for name, paths in selected.paths.items()}
    for other in complete:
        is_equal = members == {name: set(paths) for name, paths in other.paths.items()}
        if not is_equal or (other.labels and other.labels != selected.labels):
            files = [min(p.files, key=lambda f: "train" not in f.stem.lower()) for p in complete]
            raise UserError(
                f"{selected.root} has split lists that differ in their images or labels. "
                f"Set data.root to one of: {format_names(files)}. {IGNORE_LISTS_HINT}"
            )
    return selected


def _choose_labels(partition: Partition, paths: list[str], names: list[str]) -> list[str]:
    """Return the lists' labels, or the class names in `names` if equivalent. [] means neither."""
    classes = path_labels.parse_class_directories(names) or path_labels.parse_name_labels(names)
    is_complete = all(path in partition.labels for path in paths)
    if not is_complete or (classes and partition.has_inferred_labels):
        return classes
    labels = [partition.labels[path] for path in paths]
    has_several_numbers = all(re.fullmatch(r"[\d.-]+([\s,;]+[\d.-]+)+", text) for text in labels)
    if has_several_numbers:  # Oxford's pets: class, species and breed
        labels = [re.split(r"[\s,;]", text)[0] for text in labels]
    if len(set(zip(labels, classes, strict=False))) == len(set(labels)) == len(set(classes)):
        return classes
    if has_several_numbers:
        return []
    return labels


def _report_unlisted(count: int, partition: Partition) -> None:
    if count > 0:
        log.warning("%s images are in none of %s and are skipped.", count, partition.describe())
