"""Shared by the layout readers: their config keys, name parsing and label validation."""

import contextlib
import logging
import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from vgg_lab.data.datasets.targets import DELIMITERS, VECTOR_TASKS, RawTarget, TaskInferredError
from vgg_lab.data.datasets.wordnet import resolve_wordnet_ids
from vgg_lab.data.images import Images
from vgg_lab.data.split import SPLIT_NAMES, Split, encode_labels
from vgg_lab.utils.errors import UserError, format_names

log = logging.getLogger(__name__)

MULTILABEL_HINT = "For several labels per image, set task=multilabel."
DETECTION_HINT = "vgg-lab needs one class per image, or Pascal VOC boxes with data=boxes."
MAX_FRACTIONAL_CLASSES = 10  # grades such as 0.5, 1.0 and 1.5
MAX_INTEGER_GRADES = 20
# Tokens in directory and table names that identify neither a class nor a split.
_GENERIC_TOKENS = {*"image images img imgs data dataset set label labels annotations list".split()}
_GROUP_KEYS = ("group_column", "group_pattern")
_NUMBER = re.compile(r"0*(\d+)(?:\.0*)?", re.ASCII)
# Annotation tools' names for images without a label, reduced to their letters.
_UNLABELED_NAMES = frozenset(
    """unlabeled unlabelled nolabel nolabels notlabeled notlabelled unannotated untagged tolabel
    unsorted tosort uncategorized uncategorised""".split()
)
_OPPOSITE_NAMES = ("label", "with_label", "has_label", "sorted", "tagged")
_CLASS_TOKENS = frozenset("label labels class category id code species identity".split())
_MEASUREMENT_TOKENS = frozenset(
    """age boneage price cost weight mass height width length size area volume depth distance count
    score rating angle speed temperature year months days value percent bmi yield""".split()
)


class MissingLabelsError(UserError):
    """The images have no labels."""


@dataclass(frozen=True)
class LayoutConfig:
    """The `data.*` keys that resolve an ambiguous layout. conf/data/base.yaml explains each."""

    image_column: str | int | None = None
    label_column: str | int | list[str | int] | None = None
    split_column: str | int | None = None
    image_folder: str | None = None
    label_pattern: str | None = None
    group_column: str | int | None = None
    group_pattern: str | None = None
    task: str | None = None  # the top-level key; None infers it from the labels

    @classmethod
    def from_mapping(cls, config: Mapping[str, Any]) -> Self:
        """Extract the keys from a data config, or from a dataset's stored description."""
        return cls(**{key.name: config.get(key.name) for key in fields(cls)})

    def to_dict(self) -> dict[str, Any]:
        """Return the `data.*` keys that are not None."""
        return {k: value for k, value in vars(self).items() if value is not None and k != "task"}

    @property
    def has_vector_targets(self) -> bool:
        return self.task in VECTOR_TASKS

    def get_label_columns(self) -> list[str | int]:
        """Return the items of `label_column`, of which only a vector task may have several."""
        column = self.label_column
        columns = column if isinstance(column, list) else [] if column is None else [column]
        if len(columns) > 1 and not self.has_vector_targets:
            raise UserError(
                f"data.label_column={columns} needs task=multilabel or task=regression."
            )
        return columns

    def needs_table(self) -> bool:
        """Return whether a key implies that the labels are in a table."""
        names = self.to_dict().keys() - {*_GROUP_KEYS, "label_pattern"}
        return self.has_vector_targets or bool(
            names - {"split_column"} if self.split_column == "none" else names
        )

    def reject_other_keys(self, origin: str, *used_keys: str) -> None:
        """Raise UserError if any key other than `used_keys` is set."""
        if unused := [f"{k}={value}" for k, value in self.to_dict().items() if k not in used_keys]:
            raise UserError(f"data.{unused[0]} has no effect on {origin}. Remove it.")

    def reject_unused_keys(self, origin: str, *used_keys: str) -> None:
        """Reject other keys, except for the group keys, which `assign_groups` validates."""
        self.reject_other_keys(origin, *used_keys, *_GROUP_KEYS)


@dataclass
class TableSplit(Split):
    """A split with the columns that may identify its groups, as one bytes value per image."""

    id_columns: dict[str, np.ndarray] = field(default_factory=dict)


def get_id_columns(split: Split) -> dict[str, np.ndarray]:
    """Return the candidates for `split.groups`, by column title."""
    return split.id_columns if isinstance(split, TableSplit) else {}


def add_id_columns(split: Split, columns: Mapping[str, np.ndarray]) -> Split:
    """Return `split` with additional ID columns."""
    attributes = {key.name: getattr(split, key.name) for key in fields(Split)}
    return TableSplit(**attributes, id_columns={**get_id_columns(split), **columns})


def select_images(split: Split, mask: np.ndarray) -> Split:
    """Return the images in `mask` with their ID columns, and drop classes that become empty."""
    subset = split.take(mask)
    used, labels = np.unique(subset.labels, return_inverse=True)
    subset = replace(subset, labels=labels, class_names=[split.class_names[n] for n in used])
    return add_id_columns(subset, {name: ids[mask] for name, ids in get_id_columns(split).items()})


def normalize_number(name: str) -> str:
    """Return "1" for "00001" and "1.0", and any other name unchanged."""
    return match[1] if (match := _NUMBER.fullmatch(name)) else name


def tokenize_name(name: str) -> list[str]:
    """Return the lowercase words of a name such as "trainLabels" or "seg_test2"."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?=set$)", " ", name)
    return re.findall(r"[^\W\d_]+", name.lower())


def find_split_name(name: str) -> str | None:
    """Return the one split that `name` mentions, such as "test" for "seg_test"."""
    splits = [SPLIT_NAMES[token] for token in tokenize_name(name) if token in SPLIT_NAMES]
    return splits[0] if len(splits) == 1 else None


def strip_split_name(name: str) -> str:
    """Return the tokens other than split names and generic ones: "seg" for "seg_test_data"."""
    tokens = tokenize_name(name)
    return " ".join(t for t in tokens if t not in SPLIT_NAMES and t not in _GENERIC_TOKENS)


def match_split_name(name: str) -> str | None:
    """Return the split that all of `name` denotes, as "valid" and "training_set" do."""
    return None if strip_split_name(name) else find_split_name(name)


def is_unlabeled_name(name: str) -> bool:
    """Return whether a name such as "_unlabeled" or "no_label" marks images without a class."""
    tokens = (token for token in tokenize_name(name) if token not in _GENERIC_TOKENS - {"label"})
    return "".join(tokens) in _UNLABELED_NAMES


@contextlib.contextmanager
def skip_unlabeled_test(split_name: str, split_count: int, origin: object) -> Iterator[None]:
    """Suppress MissingLabelsError for a test split, unless it is the only split."""
    try:
        yield
    except MissingLabelsError:
        if split_name != "test" or split_count == 1:
            raise
        log.info("%s has no labels, so it is not evaluated.", origin)


def build_split(
    images: Images,
    names: Sequence[str],
    origin: str,
    id_columns: Mapping[str, np.ndarray] | None = None,
    counts: np.ndarray | int = 1,
) -> Split:
    """Validate the class names, drop unlabeled images, and return the split.

    Args:
        images: The images.
        names: The class of each image, or of each run of `counts` images.
        origin: The source of the labels, for the log and for errors.
        id_columns: The columns that may identify groups.
        counts: The number of consecutive images for each name.
    """
    if names and isinstance(names[0], RawTarget):
        log.info("%s: %s images", origin, f"{len(names):,}")
        return add_id_columns(Split(images, np.arange(len(names)), list(names)), id_columns or {})
    labels, classes = encode_labels(names)
    if len(splits := [name for name in classes if match_split_name(name)]) > 1:
        raise UserError(f"{origin}: {format_names(splits)} are names of splits, not of classes.")
    split = Split(images, np.repeat(labels, counts), resolve_wordnet_ids(classes))
    split = add_id_columns(split, id_columns) if id_columns else split
    # Beside "label", as in images of bottles, "no_label" is a class.
    has_opposite = any(name.lower() in _OPPOSITE_NAMES for name in classes)
    if unlabeled := [name for name in classes if is_unlabeled_name(name) and not has_opposite]:
        mask = np.isin(split.labels, [classes.index(name) for name in unlabeled])
        message = f"{origin}: {mask.sum():,} images in {format_names(unlabeled)} have no label"
        if mask.all():
            raise MissingLabelsError(f"{message}, and there are no other images.")
        log.warning("%s and are skipped. If that is a class, rename it.", message)
        split = select_images(split, ~mask)
    _reject_spelling_variants(origin, split.class_names)
    summary = f"{len(split.class_names):,} classes" if len(split.class_names) > 1 else "1 class"
    log.info("%s: %s images in %s", origin, f"{len(split):,}", summary)
    return split


def reject_multilabel(origin: object, labels: Collection[str]) -> None:
    """Raise UserError for labels such as "rust scab" beside "rust" and "scab"."""
    tokens = {label: re.findall(r"""[^\s,;|\[\]'"]+""", label) for label in labels}
    single_labels = {parts[0] for parts in tokens.values() if len(parts) == 1}
    is_combined = len(labels) > len({part for parts in tokens.values() for part in parts})
    for label, parts in sorted(tokens.items()):
        if len(parts) > 1 and (is_combined or single_labels >= {*parts} or label.startswith("[")):
            message = f"{origin}: {label!r} combines the labels {format_names(parts)}."
            is_delimited = single_labels >= {*parts} and any(mark in label for mark in DELIMITERS)
            if is_delimited or label.startswith(("[", "{")):
                raise TaskInferredError(message)
            raise UserError(
                f"{message} {MULTILABEL_HINT} If each such value is one class, set task=multiclass."
            )


def reject_measurements(
    origin: object, title: str, labels: Sequence[str], task: str | None, is_explicit: bool = True
) -> None:
    """Raise UserError if `labels` are regression targets, which would each become a class.

    Args:
        origin: The file, for the message.
        title: The column's title.
        labels: The column's cells.
        task: The value of `task=`. If it is set, any labels pass.
        is_explicit: Whether the column is known to be the label, so that sparse integers pass.
    """
    if task is not None:
        return
    distinct_labels = sorted(set(labels) - {"", "NA", "N/A", "n/a", "?", "-"})
    try:
        values = {float(label.replace(",", ".").removesuffix("%")) for label in distinct_labels}
    except ValueError:
        return
    values = set(filter(math.isfinite, values))
    tokens = set(tokenize_name(title))
    is_mostly_unique, is_class_title = len(values) > len(labels) / 2, bool(tokens & _CLASS_TOKENS)
    if not all(value.is_integer() for value in values):
        is_measurement = len(values) > MAX_FRACTIONAL_CLASSES or is_mostly_unique
    elif len(values) <= MAX_INTEGER_GRADES:
        is_measurement = False
    elif tokens & _MEASUREMENT_TOKENS and not is_class_title:
        is_measurement = True
    else:
        # Class indices have no gaps, unless the column covers a subset of the classes.
        has_gaps = max(values) - min(values) >= len(values)
        is_sparse = is_mostly_unique or (not is_class_title and len(values) > len(labels) / 5)
        is_measurement = has_gaps and is_sparse and not is_explicit
    if is_measurement:
        message = (
            f"{origin}: the column {title} holds measurements, not classes: {len(values):,} "
            f"distinct values in {len(labels):,} rows ({format_names(distinct_labels[:3])}, ...)."
        )
        if not all(value.is_integer() for value in values):
            raise TaskInferredError(message, "regression")
        raise UserError(f"{message} Set task=regression, or task=multiclass for class indices.")


def _reject_spelling_variants(origin: str, classes: Sequence[str]) -> None:
    spellings: dict[str, list[str]] = {}
    for name in classes:
        normalized = unicodedata.normalize("NFKC", name).casefold().strip(".\0")
        spellings.setdefault(normalize_number(" ".join(normalized.split())), []).append(name)
    for key, names in spellings.items():
        is_letter = len(key) == 1 and not key.isdecimal()  # "a" and "A" may be two classes
        if len(set(names)) > 1 and not is_letter:
            raise UserError(f"{origin}: {format_names(names)} look like one class. Use one name.")
