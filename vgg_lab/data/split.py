"""Labelled images, with subset selection and label remapping."""

import hashlib
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from vgg_lab.data.images import Images
from vgg_lab.utils.errors import UserError, format_names

if TYPE_CHECKING:
    from vgg_lab.data.duplicates.fingerprints import ImageFingerprints

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
# For each class, the range of hashes that is held out. An int is a range that starts at 0.
Cutoffs = dict[str, int | list[int]]
_OPTIONAL_COLUMNS = ("groups", "cluster_ids", "shares_group", "targets")


@dataclass
class Boxes:
    """The ground-truth boxes of a split, sorted by image and then by decreasing area."""

    image: np.ndarray
    label: np.ndarray
    corners: np.ndarray  # (left, top, right, bottom), as fractions of the image
    annotation_errors: Sequence[tuple[str, str]] = ()  # (file, what was clipped or dropped)

    def get_rows(self, index: int) -> slice:
        return slice(*np.searchsorted(self.image, [index, index + 1]))


@dataclass
class Split:
    """Images, with labels that index `class_names`."""

    images: Images
    labels: np.ndarray
    class_names: list[str]
    boxes: Boxes | None = None
    fingerprints: "ImageFingerprints | None" = None  # cached here once they have been computed
    # Each image's patient, lesion or track ID as bytes, comparable across splits; b"" for none.
    groups: np.ndarray | None = None
    # For an evaluated split: IDs that are equal for the images of one group or duplicate cluster,
    cluster_ids: np.ndarray | None = None
    shares_group: np.ndarray | None = None  # and whether that also has training images.
    task: str = "multiclass"
    # For multilabel and regression, (images, class_names), with NaN where a label is masked.
    # `labels` are then only the strata that validation images are drawn from.
    targets: np.ndarray | None = None
    tag_locations: dict[str, str] | None = None  # if labels are named: each one's first row

    def __len__(self) -> int:
        return len(self.labels)

    def get_targets(self) -> np.ndarray:
        """Return what a batch's `labels` are taken from."""
        return self.labels if self.targets is None else self.targets

    def count_by_class(self) -> np.ndarray:
        """Return the number of images with each class, or with a value for each target."""
        if self.targets is None:
            return np.bincount(self.labels, minlength=len(self.class_names))
        return (self.targets == 1 if self.task == "multilabel" else np.isfinite(self.targets)).sum(
            0
        )

    def format_label(self, index: int) -> str:
        """Return an image's class, tags or values as text."""
        if self.targets is None:
            return self.class_names[self.labels[index]]
        return format_targets(self.targets[index], self.class_names, self.task)

    def take(self, mask: np.ndarray) -> "Split":
        """Return the images for which `mask` is true."""
        boxes = self.boxes
        if boxes is not None:
            box_mask = mask[boxes.image]
            image_indices = (np.cumsum(mask) - 1)[boxes.image[box_mask]]
            boxes = Boxes(image_indices, boxes.label[box_mask], boxes.corners[box_mask])
        indices = np.flatnonzero(mask)
        fingerprints = self.fingerprints and self.fingerprints.take(indices)
        columns = {key: getattr(self, key) for key in _OPTIONAL_COLUMNS}
        return Split(
            self.images.take(indices),
            self.labels[indices],
            self.class_names,
            boxes,
            fingerprints,
            task=self.task,
            tag_locations=self.tag_locations,
            **{key: None if column is None else column[indices] for key, column in columns.items()},
        )

    def get_spaced_indices(self, count: int) -> np.ndarray:
        """Return at most `count` evenly spaced indices, since a split may be sorted by class."""
        return np.linspace(0, len(self) - 1, min(count, len(self))).round().astype(np.int64)

    def select_evenly_spaced(self, count: int) -> "Split":
        """Return at most `count` evenly spaced images."""
        return self.take(np.isin(np.arange(len(self)), self.get_spaced_indices(count)))

    def remap_labels(self, class_names: Sequence[str], split_name: str) -> "Split":
        """Return the same images with labels that index `class_names`, matched by name."""
        if list(class_names) == self.class_names:
            return self
        if self.targets is not None:
            return self._remap_targets(self.targets, list(class_names), split_name)
        indices = {name: index for index, name in enumerate(class_names)}
        # Class 1 in a table matches the directory 00001.
        unpadded = {int(name): index for name, index in indices.items() if name.isdecimal()}
        for name in self.class_names:
            if name.isdecimal() and int(name) in unpadded:
                indices.setdefault(name, unpadded[int(name)])
        used_names = [self.class_names[label] for label in np.unique(self.labels)]
        if unknown := [name for name in used_names if name not in indices]:
            is_imagenet = len(class_names) == 1000 and all(map(str.isdecimal, unknown))
            hint = " If these are ImageNet's class indices, use data=imagenet." * is_imagenet
            raise UserError(
                f"{split_name} has classes that the model does not have: {format_names(unknown)}. "
                f"The model's classes are: {format_names(class_names)}.{hint}"
            )
        lookup = np.array([indices.get(name, -1) for name in self.class_names])
        boxes = self.boxes and replace(self.boxes, label=lookup[self.boxes.label])
        return replace(self, labels=lookup[self.labels], class_names=list(class_names), boxes=boxes)

    def _remap_targets(self, targets: np.ndarray, names: list[str], split_name: str) -> "Split":
        indices, locations = (
            {name: i for i, name in enumerate(self.class_names)},
            self.tag_locations,
        )
        known = format_names(names, 30)
        for name in sorted(indices.keys() - set(names)):
            if locations is None:
                raise UserError(f"{split_name} has the column {name}, but the model has: {known}.")
            if targets[:, indices[name]].any():
                raise UserError(f"{locations[name]}: unknown tag {name!r}. The model has: {known}.")
        if self.task == "regression" and (missing := [n for n in names if n not in indices]):
            raise UserError(f"{split_name} lacks {format_names(missing)}. Set data.label_column.")
        absent = np.full((len(self), 1), np.nan if locations is None else 0, np.float32)
        targets = np.hstack([targets, absent])[:, [indices.get(name, -1) for name in names]]
        labels = compute_strata(targets, self.task)
        return replace(self, labels=labels, class_names=names, targets=targets)

    def select_holdout(
        self,
        fraction: float,
        cutoffs: Cutoffs,
        groups: np.ndarray | None = None,
        fold: int | None = None,
    ) -> np.ndarray:
        """Return a mask of the images whose names hash within their class's cutoffs.

        Args:
            fraction: The fraction of each class to hold out.
            cutoffs: The existing cutoffs by class name. Missing ones are added in place.
            groups: An ID for each image. All images of a group use the hash of its first.
            fold: Which of the 1 / `fraction` folds of each class to hold out.
        """
        groups = np.arange(len(self)) if groups is None else groups
        _, first_rows, inverse = np.unique(groups, return_index=True, return_inverse=True)
        keys = (str(name).encode() for name in self.images.names[first_rows].tolist())
        hashes, labels = hash_names(keys), self.labels[first_rows]
        ordered = hashes[np.lexsort((hashes, labels))]
        by_class = np.split(ordered, np.cumsum(np.bincount(labels))[:-1])
        for label, (name, members) in enumerate(zip(self.class_names, by_class, strict=False)):
            if len(members) > 1 and fold is not None:
                # Each class starts at another fold, so that the folds' sizes stay even.
                fold_count, edges = round(1 / fraction), [0, *members[1:].tolist(), 2**56]
                part = (fold + label) % fold_count
                bounds = [edges[len(members) * n // fold_count] for n in (part, part + 1)]
                cutoffs.setdefault(name, bounds)
            elif len(members):
                count = min(max(1, round(fraction * len(members))), len(members) - 1)
                cutoffs.setdefault(name, int(members[count]))
        ranges = (cutoffs.get(name, 0) for name in self.class_names)
        low, high = np.array([r if isinstance(r, list) else [0, r] for r in ranges]).T
        return ((low[labels] <= hashes) & (hashes < high[labels]))[inverse]

    def compute_checksum(self, names_only: bool = False, with_groups: bool = False) -> str:
        """Return a hash of the images' names, labels and contents.

        `names_only` omits the contents, as checkpoint format 1 does. `with_groups` adds group IDs.
        """
        # This imports torch, which `summary` must not.
        from vgg_lab.data.duplicates.fingerprints import compute_fingerprints

        digest = hashlib.sha256(self.images.names.tobytes())
        digest.update(self.labels.astype(np.int64).tobytes())
        digest.update(b"" if self.targets is None else self.targets.tobytes())
        if not names_only:
            self.fingerprints = self.fingerprints or compute_fingerprints(self.images)
            digest.update(self.fingerprints.digests.tobytes())
            digest.update(self.boxes.corners.tobytes() if self.boxes else b"")
        if with_groups and self.groups is not None:
            digest.update(b"\0".join(self.groups.tolist()))
        return digest.hexdigest()[:16]


def compute_strata(targets: np.ndarray, task: str) -> np.ndarray:
    """Return each image's rarest label, so that rare labels reach every split. Otherwise 0."""
    if task != "multilabel" or not targets.size:
        return np.zeros(len(targets), np.int64)
    order = np.argsort((targets == 1).sum(0), kind="stable")
    is_positive = (targets == 1)[:, order]
    return np.where(is_positive.any(1), order[is_positive.argmax(1)], order[-1])


def format_targets(values: np.ndarray, names: Sequence[str], task: str) -> str:
    """Return one image's tags as "a|b", or its values as "a=1.5, b=2"."""
    if task == "multilabel":
        return "|".join(names[index] for index in np.flatnonzero(values == 1))
    return ", ".join(f"{name}={value:.6g}" for name, value in zip(names, values, strict=True))


def hash_names(names: Iterable[bytes]) -> np.ndarray:
    """Return a 56-bit hash of each name."""
    digests = (hashlib.blake2b(name, digest_size=7).digest() for name in names)
    return np.fromiter(map(int.from_bytes, digests), np.int64)


def normalize_class_name(name: str | bytes) -> str:
    """Return a class name in NFC form. macOS stores accents as separate characters."""
    text = name.decode(errors="backslashreplace") if isinstance(name, bytes) else name
    return unicodedata.normalize("NFC", text).strip()


def encode_labels(names: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Return a label for each name, and the sorted class names that the labels index."""
    classes = sorted(set(names))
    indices = {name: index for index, name in enumerate(classes)}
    return np.array([indices[name] for name in names], dtype=np.int64), classes
