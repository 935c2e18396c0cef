"""Choosing a class's decision threshold from validation scores."""

import numpy as np

MAX_LOGIT = 15  # Beyond this, probabilities round to 0 or 1 in fp32.
# With fewer positive images, the best empirical threshold lies just below the lowest of them, and
# misses many new ones.
MIN_EMPIRICAL_COUNT, PRIOR_COUNT = 100, 5


def count_outcomes(
    logits: np.ndarray, truth: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct logits, descending, with the true and false positives down to each."""
    is_known = ~np.isnan(truth)
    negated, inverse = np.unique(-logits[is_known], return_inverse=True)
    true_positives = np.bincount(inverse, truth[is_known]).cumsum()
    return -negated, true_positives, np.bincount(inverse).cumsum() - true_positives


def choose_threshold(
    logits: np.ndarray, truth: np.ndarray, criterion: str, minimum: float = 0.0
) -> float | None:
    """Return the threshold as a probability, or None if none qualifies.

    Args:
        logits: Each image's log-odds of the class.
        truth: 1 if the image has the class, 0 if not, and NaN if that is masked.
        criterion: "f1" or "balanced_accuracy" to maximize, or "recall" or "precision" to reach.
        minimum: The recall or the precision to reach, with the other as high as possible.
    """
    if not ((truth == 1).any() and (truth == 0).any()):
        return None
    if criterion == "balanced_accuracy" and (truth == 1).sum() < MIN_EMPIRICAL_COUNT:
        return _to_probability(_find_gaussian_boundary(logits[truth == 1], logits[truth == 0]))
    values, true_positives, false_positives = count_outcomes(logits, truth)
    recall = true_positives / true_positives[-1]
    precision = true_positives / (true_positives + false_positives)
    scores = {
        "f1": true_positives / (true_positives + false_positives + true_positives[-1]),
        "balanced_accuracy": recall - false_positives / false_positives[-1],
        "recall": np.where(recall >= minimum - 1e-9, precision, -np.inf),
        "precision": np.where(precision >= minimum - 1e-9, recall, -np.inf),
    }[criterion]
    if scores[index := scores.argmax()] == -np.inf:
        return None
    return _to_probability((values[index] + np.append(values, values[-1] - 2)[index + 1]) / 2)


def _find_gaussian_boundary(positives: np.ndarray, negatives: np.ndarray) -> float:
    """Return the logit that is equally many standard deviations from both classes' means."""
    negative_std = negatives.std() + 1e-9
    # The variance of a few images is uncertain, so it is shrunk toward the other class's.
    squares = len(positives) * positives.var() + PRIOR_COUNT * negative_std**2
    positive_std = np.sqrt(squares / (len(positives) - 1 + PRIOR_COUNT))
    return float(
        np.average([positives.mean(), negatives.mean()], weights=[negative_std, positive_std])
    )


def _to_probability(logit: float) -> float:
    return float(1 / (1 + np.exp(-np.clip(logit, -2 * MAX_LOGIT, MAX_LOGIT))))
