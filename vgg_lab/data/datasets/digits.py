"""scikit-learn's 1,797 handwritten digits, which need no download."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from vgg_lab.data.datasets import LazySplits
from vgg_lab.data.images import ArrayImages
from vgg_lab.data.split import Split
from vgg_lab.utils.errors import UserError


def find_splits(root: Path | None) -> LazySplits:
    if root is not None:
        raise UserError("data=digits has no data.root. For your own images, use data=folder.")
    digits = load_digits()
    gray = (digits.images * (255 / 16)).round().astype(np.uint8)
    images = ArrayImages(np.stack([gray] * 3, axis=-1), np.arange(len(gray)), "digits")
    split = Split(images, digits.target.astype(np.int64), list("0123456789"))
    is_test = split.select_holdout(0.2, {})
    return {"train": lambda: split.take(~is_test), "test": lambda: split.take(is_test)}
