"""Stratified selection of whole clusters of images, for validation splits and folds.

scikit-learn's `StratifiedGroupKFold` has no fraction, cannot continue a previous selection, and
allocates a dense matrix of clusters by classes.
"""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import coo_array, csr_array

from vgg_lab.data.duplicates.graphs import find_components
from vgg_lab.data.split import Cutoffs, Split, hash_names

_MAX_CLUSTERED_FRACTION = 0.02  # of images, up to which clusters barely affect the sizes


def join_groups(cluster_ids: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Return IDs from 0 that are equal for images linked through clusters or groups."""
    ids = np.unique(cluster_ids, return_inverse=True)[1]
    if groups is None or not len(rows := np.flatnonzero(groups != b"")):
        return ids
    _, first_rows, inverse = np.unique(groups[rows], return_index=True, return_inverse=True)
    pairs = np.stack([ids[rows], ids[rows[first_rows]][inverse]], axis=1)
    return find_components(pairs, int(ids.max()) + 1)[ids]


def select_val(
    split: Split,
    ids: np.ndarray,
    fraction: float,
    cutoffs: Cutoffs,
    fold: int | None,
    was_val: np.ndarray,
    is_trained: np.ndarray,
) -> np.ndarray:
    """Return a mask of the images to hold out, which consists of whole clusters.

    Args:
        split: The images to select from.
        ids: Their clusters, from `join_groups`.
        fraction: The fraction of each class to hold out.
        cutoffs: As for `Split.select_holdout`, which adds the missing ones.
        fold: Which of the 1 / `fraction` folds to hold out.
        was_val: A mask of the images whose clusters the run has held out so far. They stay.
        is_trained: The same for those that it has trained on, which the caller removes.
    """
    is_val = split.select_holdout(fraction, cutoffs, ids, fold)
    if split.groups is None and 1 - (ids.max() + 1) / len(ids) <= _MAX_CLUSTERED_FRACTION:
        return is_val | was_val
    first_rows = np.unique(ids, return_index=True)[1]
    if fold is not None:
        is_val = _assign_folds(split, ids, round(1 / fraction))[ids] == fold
        return was_val | (is_val & ~is_trained if was_val.any() else is_val)
    selected = (was_val & ~is_trained)[first_rows]
    return was_val | _select_fraction(split, ids, fraction, selected, is_trained[first_rows])[ids]


def _select_fraction(
    split: Split, ids: np.ndarray, fraction: float, selected: np.ndarray, excluded: np.ndarray
) -> np.ndarray:
    """Add clusters that are not `excluded` to `selected`, up to `fraction` of each class."""
    counts, order = _count_classes(split, ids), _sort_by_hash(split, ids)
    totals, selected = counts.sum(axis=0), selected.copy()
    targets, current = np.maximum(fraction * totals, 1), selected.astype(np.int64) @ counts

    def generate_candidates(order: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield the clusters with a class below its target that leave each class in train."""
        for cluster in order[~(selected | excluded)[order]].tolist():
            classes, sizes = _get_row(counts, cluster)
            needs_images = (current[classes] < targets[classes]).any()
            if needs_images and (current[classes] + sizes < totals[classes]).all():
                yield cluster, classes, sizes

    def select_cluster(cluster: int, classes: np.ndarray, sizes: np.ndarray) -> None:
        selected[cluster] = True
        current[classes] += sizes

    # The hash order keeps the selection unbiased, and mostly unchanged when files are added.
    for cluster, classes, sizes in generate_candidates(order):
        if (current[classes] + sizes <= 1.05 * targets[classes] + 0.5).all():
            select_cluster(cluster, classes, sizes)
    by_size = order[np.argsort(counts.sum(axis=1)[order], kind="stable")]
    for cluster, classes, sizes in generate_candidates(by_size):
        errors = current[classes] - targets[classes]
        if (((errors + sizes) ** 2 - errors**2) / targets[classes]).sum() < 0:
            select_cluster(cluster, classes, sizes)
    limits = np.maximum(2 * targets, totals / 2)
    for cluster, classes, sizes in generate_candidates(by_size):
        # A rare class must not select a cluster that contains most of another class.
        overshoots = current[classes] + sizes > limits[classes]
        if not current[classes].all() and not (overshoots & (current[classes] > 0)).any():
            select_cluster(cluster, classes, sizes)
    return selected


def _assign_folds(split: Split, ids: np.ndarray, fold_count: int) -> np.ndarray:
    """Return each cluster's fold. The largest go first, each to the fold that lacks its classes."""
    counts, order = _count_classes(split, ids), _sort_by_hash(split, ids)
    totals, fold_counts = counts.sum(axis=0), np.zeros((counts.shape[1], fold_count))
    folds, fold_sizes = np.zeros(len(order), np.int64), np.zeros(fold_count)
    for cluster in order[np.argsort(-counts.sum(axis=1)[order], kind="stable")].tolist():
        classes, sizes = _get_row(counts, cluster)
        costs = (fold_counts[classes] * (sizes / totals[classes])[:, None]).sum(axis=0)
        folds[cluster] = fold = np.lexsort((fold_sizes, costs))[0]
        fold_counts[classes, fold] += sizes
        fold_sizes[fold] += sizes.sum()
    return folds


def _count_classes(split: Split, ids: np.ndarray) -> csr_array:
    """Return the number of images by cluster and class."""
    return coo_array((np.ones(len(ids), np.int64), (ids, split.labels))).tocsr()


def _get_row(counts: csr_array, row: int) -> tuple[np.ndarray, np.ndarray]:
    entries = slice(counts.indptr[row], counts.indptr[row + 1])
    return counts.indices[entries], counts.data[entries]


def _sort_by_hash(split: Split, ids: np.ndarray) -> np.ndarray:
    """Sort the clusters by a hash of their first image's group, or else of its name."""
    first_rows = np.unique(ids, return_index=True)[1]
    names = split.images.names[first_rows].tolist()
    groups = [b""] * len(names) if split.groups is None else split.groups[first_rows].tolist()
    keys = (group or str(name).encode() for group, name in zip(groups, names, strict=True))
    return np.argsort(hash_names(keys), kind="stable")
