import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vgg_lab
from tests.support import (
    TINY,
    read_csv_rows,
    read_result,
    run_command,
    run_job,
    write_image_dataset,
)
from vgg_lab.data.images import ArrayImages
from vgg_lab.data.split import Split
from vgg_lab.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("skip_figures")


@given(st.lists(st.integers(2, 30), min_size=1, max_size=5), st.integers(2, 12))
def test_folds_are_a_stratified_partition(class_counts, fold_count):
    labels = np.repeat(np.arange(len(class_counts)), class_counts)
    images = ArrayImages(np.zeros((len(labels), 1, 1, 3), np.uint8), np.arange(len(labels)), "")
    split = Split(images, labels, list("abcde"[: len(class_counts)]))
    val_masks = np.array(
        [split.select_holdout(1 / fold_count, {}, fold=fold) for fold in range(fold_count)]
    )
    assert (val_masks.sum(0) == 1).all()
    for label in range(len(class_counts)):
        assert np.ptp(val_masks[:, labels == label].sum(1)) <= 1


def test_a_sweep_over_folds_is_one_row_and_evaluate_restores_every_fold(image_directory):
    arguments = [
        *TINY,
        "data=folder",
        f"data.root={image_directory}",
        "data.batch_size=8",
        "data.folds=5",
    ]
    run_command("train", "-m", *arguments, "data.fold=range(5)", "hydra.sweep.dir=s")
    directories = [f"s/data.fold={fold}" for fold in range(5)]
    val_paths = [
        [row["path"] for row in read_csv_rows(f"{directory}/val_predictions.csv")]
        for directory in directories
    ]
    assert sorted(np.concatenate(val_paths)) == sorted(map(str, image_directory.rglob("*.png")))
    (row,) = read_csv_rows("s/report.csv")
    mean = np.mean([read_result(directory)["val"]["top1"] for directory in directories])
    assert (row["runs"], float(row["val_top1"])) == ("5", pytest.approx(mean))
    run_job("evaluate", "evaluation", f"weights={directories[3]}")
    assert [row["path"] for row in read_csv_rows("evaluation/predictions.csv")] == val_paths[3]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"folds": 3}, "needs a data.fold"),
        ({"folds": 3, "fold": 3}, "needs a data.fold"),
        ({"folds": 3, "fold": 0, "val_fraction": 0.5}, "leave out data.val_fraction"),
        ({"folds": 3, "fold": 0}, "has a val split"),
    ],
)
def test_invalid_fold_keys_are_rejected(keys, message):
    for seed, name in enumerate(("train", "val")):
        write_image_dataset(f"x/{name}", 3, seed=seed)
    with pytest.raises(UserError, match=message):
        vgg_lab.ImageDataModule("folder", "x", **keys).get_split("train")
