"""Deciding from the training images whether a horizontal flip changes their labels.

A flip preserves a class whose images are as likely as their mirror images. For each class, a
linear classifier is fitted to separate its images from their mirror images, and cross-validated.
Testing classes separately finds one mirrored pair among any number of symmetric classes.
"""

import contextlib
import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy.special import bdtrc

from vgg_lab.data.images import Images
from vgg_lab.data.reading import UnreadableImageError
from vgg_lab.data.split import Split
from vgg_lab.data.transforms.asymmetry import THUMBNAIL_SIZE, compute_asymmetry_features
from vgg_lab.data.workers import WorkerPool, choose_worker_count

SAMPLE_COUNT = 600  # divided among the classes
PIXEL_BUDGET = 10**8  # about a second of decoding; larger images get a smaller sample
MIN_CLASS_SAMPLES = 24
FOLD_COUNT = 8
MAX_P_VALUE = 1e-3  # for all classes, or all pairs of classes, together
MIN_CLASS_ACCURACY = 0.85  # Natural classes reach about 0.7 from framing bias alone.
MIN_PAIR_ACCURACY = 0.65  # lower, because a flip then produces images of another class


class _Candidate(NamedTuple):
    """A class whose images are separable from their mirror images better than by chance."""

    features: np.ndarray
    weights: np.ndarray
    correct_count: int


def _test_class(images: Images, indices: np.ndarray) -> _Candidate | None:
    thumbnails = []
    for index in indices.tolist():
        with contextlib.suppress(UnreadableImageError):  # Training and check_data report it.
            image = images.read(index, lambda width, height: THUMBNAIL_SIZE / min(width, height))
            thumbnails.append(image.resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BILINEAR))
    if not thumbnails:
        return None
    features = compute_asymmetry_features(np.stack(thumbnails))
    correct_count = _run_cross_validation(features)
    if not _is_significant(correct_count, len(features), 0.6, 0.05):
        return None
    return _Candidate(features, _fit_weights(features), correct_count)


def find_oriented_classes(split: Split, workers: int | None = None) -> list[str]:
    """Return the classes that a horizontal flip would change, independently of any seed."""
    samples = _sample_classes(split)
    if sum(map(len, samples.values())) <= 2 * SAMPLE_COUNT:
        workers = 0
    elif workers is None:
        workers = choose_worker_count(len(split))
    pool = WorkerPool(functools.partial(_test_class, split.images), list(samples.values()), workers)
    with torch.random.fork_rng([]):  # A DataLoader draws a seed, and a resumed run skips this one.
        results = [result for _, result in pool]
    candidates = {name: result for name, result in zip(samples, results, strict=True) if result}
    class_count = len(split.class_names)
    max_p_value = MAX_P_VALUE / class_count
    oriented = {
        name
        for name, (features, _, correct_count) in candidates.items()
        if _is_significant(correct_count, len(features), MIN_CLASS_ACCURACY, max_p_value)
    }
    for pair in itertools.permutations(candidates, 2):
        if not oriented.issuperset(pair) and _is_mirrored_pair(
            candidates[pair[0]], candidates[pair[1]], max_p_value / (class_count - 1)
        ):
            oriented.update(pair)
    return [name for name in split.class_names if name in oriented]


def has_flip_transform(component: Any) -> bool:
    """Return whether a transform, list or Dataset contains a `*HorizontalFlip*` class."""
    if isinstance(component, list | tuple):
        return any(map(has_flip_transform, component))
    if component is None:
        return False
    if "HorizontalFlip" in type(component).__name__:
        return bool(getattr(component, "p", 1))
    attributes = ("transforms", "transform", "dataset", "datasets")
    return has_flip_transform([getattr(component, name, None) for name in attributes])


def _sample_classes(split: Split) -> dict[str, np.ndarray]:
    """Return evenly spaced indices from each class, in order."""
    count = min(SAMPLE_COUNT, PIXEL_BUDGET // _estimate_pixel_count(split))
    limit = max(MIN_CLASS_SAMPLES, count // len(split.class_names))
    order = np.argsort(split.labels, kind="stable")
    members = np.split(order, np.cumsum(np.bincount(split.labels))[:-1])
    if split.targets is not None:
        members = [np.flatnonzero(column == 1) for column in split.targets.T]
    return {
        name: indices[np.linspace(0, len(indices) - 1, min(limit, len(indices))).astype(int)]
        for name, indices in zip(split.class_names, members, strict=False)
    }


def _estimate_pixel_count(split: Split) -> int:
    """Return the median pixel count of three images."""
    pixel_counts = []
    for index in split.get_spaced_indices(3).tolist():
        with contextlib.suppress(UnreadableImageError):
            pixel_counts.append(math.prod(split.images.read(index).size))
    return int(np.median(pixel_counts or [1]))


def _fit_weights(features: np.ndarray) -> np.ndarray:
    """Fit a diagonal discriminant. Cubed z-scores keep noisy features from masking a few."""
    norms = np.sqrt(np.square(features).sum(0)) + 1e-2
    z_scores = features.sum(0) / norms
    return z_scores * np.square(z_scores) / norms


def _run_cross_validation(features: np.ndarray) -> int:
    """Return the number of images that are classified correctly out of fold."""
    # Contiguous folds keep most frames of a burst, whose names are adjacent, in one fold.
    folds = np.arange(len(features)) * FOLD_COUNT // len(features)
    return sum(
        int((features[folds == fold] @ _fit_weights(features[folds != fold]) > 0).sum())
        for fold in np.unique(folds)
    )


def _is_mirrored_pair(first: _Candidate, second: _Candidate, max_p_value: float) -> bool:
    """Return whether the classifier of `first` labels the images of `second` as mirrored."""
    mirrored_count = int((second.features @ first.weights < 0).sum())
    count = len(first.features) + len(second.features)
    if not _is_significant(mirrored_count, len(second.features), MIN_PAIR_ACCURACY, 0.005):
        return False
    correct_count = first.correct_count + mirrored_count
    return _is_significant(correct_count, count, MIN_PAIR_ACCURACY, max_p_value)


def _is_significant(
    correct_count: int, count: int, min_accuracy: float, max_p_value: float
) -> bool:
    """Run a one-sided binomial test against chance, with a minimum effect size."""
    p_value = bdtrc(correct_count - 1, count, 0.5)
    return correct_count >= min_accuracy * count and bool(p_value < max_p_value)
