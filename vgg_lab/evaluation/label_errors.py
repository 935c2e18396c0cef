"""Ranking likely label errors by out-of-fold predictions from fixed features."""

from typing import NamedTuple

import numpy as np

from vgg_lab.data.split import Split, format_targets
from vgg_lab.utils.errors import UserError

FOLD_COUNT = 10
MAX_IMAGES, MAX_TARGET_COUNT = 500_000, 10**8  # the latter is images times classes
MAX_TUNING_IMAGES = 3000  # on which the ridge penalty is chosen


class LabelRanking(NamedTuple):
    scores: np.ndarray  # higher for a more likely error
    suggestions: list[str]


def check_ranking_size(image_count: int, class_count: int) -> None:
    if not FOLD_COUNT <= image_count <= MAX_IMAGES or image_count * class_count > MAX_TARGET_COUNT:
        raise UserError(
            f"weights= ranks the labels of {FOLD_COUNT} to {MAX_IMAGES:,} images, with at most "
            f"{MAX_TARGET_COUNT:,} images times classes. There are {image_count:,} images of "
            f"{class_count:,} classes."
        )


def rank_labels(features: np.ndarray, splits: list[Split], cluster_ids: np.ndarray) -> LabelRanking:
    """Score each image's label by ridge regression that was fitted without its cluster.

    Args:
        features: A row for each image of `splits`, in order.
        splits: Splits with equal `class_names`.
        cluster_ids: Equal for the images of one group or of one set of duplicates.
    """
    names, task = splits[0].class_names, splits[0].task
    labels = np.concatenate([split.get_targets() for split in splits])
    targets = np.eye(len(names), dtype=np.float32)[labels] if task == "multiclass" else labels
    mean, std = np.nan_to_num(np.nanmean(targets, 0)), np.nanstd(targets, 0).clip(min=1e-30)
    predictions = _predict_out_of_fold(features, np.nan_to_num(targets - mean), cluster_ids) + mean
    if task == "multiclass":
        others = np.where(targets == 1, -np.inf, predictions)
        margins = others.max(1) - predictions[targets == 1]
        return LabelRanking(margins, [names[label] for label in predictions.argmax(1)])
    if task == "multilabel":
        scores = np.nan_to_num((1 - 2 * targets) * (2 * predictions - 1), nan=-np.inf).max(1)
        predictions = predictions > 0.5
    else:
        scores = np.abs((targets - predictions) / std).max(1)
    return LabelRanking(scores, [format_targets(row, names, task) for row in predictions])


def _predict_out_of_fold(features: np.ndarray, targets: np.ndarray, ids: np.ndarray) -> np.ndarray:
    from sklearn.linear_model import Ridge, RidgeCV
    from sklearn.model_selection import GroupKFold, cross_val_predict
    from sklearn.preprocessing import normalize

    if (cluster_count := len(np.unique(ids))) < 2:
        raise UserError("weights= needs two groups of images, to predict each from the other.")
    features = normalize(features - features.mean(0))
    # One image per cluster, because leave-one-out would otherwise see its duplicates.
    rows = np.random.default_rng(0).permutation(np.unique(ids, return_index=True)[1])
    rows = rows[:MAX_TUNING_IMAGES]
    alpha = RidgeCV(np.logspace(-2, 2, 9)).fit(features[rows], targets[rows]).alpha_
    folds = GroupKFold(min(FOLD_COUNT, cluster_count), shuffle=True, random_state=0)
    predictions = cross_val_predict(Ridge(alpha), features, targets, groups=ids, cv=folds)
    return predictions.reshape(targets.shape)
