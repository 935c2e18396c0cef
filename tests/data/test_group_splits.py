"""Groups stay in one split and fold, and metrics account for them."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.support import TINY, generate_image, run_job
from vgg_lab.data.audit import audit_dataset
from vgg_lab.data.datasets import Source
from vgg_lab.data.images import ArrayImages
from vgg_lab.data.split import Split
from vgg_lab.data.splits.dataset_splits import DataSplits
from vgg_lab.data.splits.holdout import join_groups, select_val
from vgg_lab.evaluation.reporting import compute_group_metrics, describe_split
from vgg_lab.evaluation.result import EvaluationResult, compute_effective_count
from vgg_lab.tasks.scoring import choose_split
from vgg_lab.utils.errors import UserError


@pytest.fixture(autouse=True)
def read_groups_from_names(monkeypatch):
    """Assign the file GROUP-N.png to GROUP, independently of group detection."""
    find_splits = Source.find_splits

    def add_groups(split):
        stems = [Path(split.images.get_path(index)).stem for index in range(len(split))]
        return replace(split, groups=np.array([stem.split("-")[0].encode() for stem in stems]))

    def find_grouped_splits(*arguments):
        loaders = find_splits(*arguments)
        return {name: lambda load=load: add_groups(load()) for name, load in loaders.items()}

    monkeypatch.setattr(Source, "find_splits", find_grouped_splits)


def write_patients(root, patients, views=range(3)):
    for patient in patients:
        (directory := Path(root, "ab"[patient % 2])).mkdir(parents=True, exist_ok=True)
        for view in views:
            generate_image([patient, view], (16, 16)).save(directory / f"p{patient}-{view}.png")


def select_groups(labels, groups, fraction, fold=None):
    count = len(labels)
    images = ArrayImages(np.zeros((count, 1, 1, 3), np.uint8), np.arange(count), "")
    names = list(map(str, range(max(labels) + 1)))
    split = Split(images, np.array(labels), names, groups=np.array(groups).astype(bytes))
    ids, empty_mask = join_groups(np.arange(count), split.groups), np.zeros(count, bool)
    return select_val(split, ids, fraction, {}, fold, empty_mask, empty_mask)


GENERATOR = np.random.default_rng(0)
UNEVEN_GROUPS = np.repeat(np.arange(80), GENERATOR.integers(1, 20, 80))
DOMINANT_GROUPS = np.concatenate([np.zeros(200, int), np.arange(1, 201)])
LAYOUTS = {
    "uneven sizes": (UNEVEN_GROUPS % 3, UNEVEN_GROUPS),
    "a rare class": ((UNEVEN_GROUPS < 12).astype(int), UNEVEN_GROUPS),
    "mixed labels": (GENERATOR.integers(0, 3, len(UNEVEN_GROUPS)), UNEVEN_GROUPS),
    "every class in every group": (np.arange(200) % 10, np.arange(200) // 20),
    "one dominant group": (np.arange(400) % 2, DOMINANT_GROUPS),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_val_keeps_groups_intact_and_is_stratified(layout):
    labels, groups = LAYOUTS[layout]
    is_val = select_groups(labels, groups, 0.2)
    assert not set(groups[is_val]) & set(groups[~is_val])
    assert np.bincount(labels, is_val) / np.bincount(labels) == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("layout", list(LAYOUTS)[:-1])
def test_folds_partition_the_groups_evenly(layout):
    labels, groups = LAYOUTS[layout]
    folds = np.array([select_groups(labels, groups, 0.2, fold) for fold in range(5)])
    assert (folds.sum(axis=0) == 1).all()
    for is_val in folds:
        assert not set(groups[is_val]) & set(groups[~is_val])
        assert np.bincount(labels, is_val) / np.bincount(labels) == pytest.approx(0.2, abs=0.05)


def test_two_groups_per_class_give_a_val_and_one_is_rejected():
    assert select_groups([0, 0, 1, 1] * 5, [0, 1, 2, 3] * 5, 0.1).sum() == 10
    write_patients("x", range(2))
    with pytest.raises(UserError, match="too few groups"):
        DataSplits("folder", "x", 0.2).get_split("val")


def test_groups_are_joined_through_duplicates():
    ids = join_groups(np.array([0, 1, 1, 2, 3, 4]), np.array([b"a", b"a", b"b", b"b", b"", b""]))
    assert ids.tolist() == [0, 0, 0, 0, 1, 2]


@pytest.mark.parametrize("fold", [None, 1])
def test_no_group_changes_split_when_files_are_added(fold):
    write_patients("x", range(20))
    before = DataSplits("folder", "x", 0.2, fold=fold)
    description = json.loads(json.dumps(before.describe()))
    arguments = "folder", "x", 0.2, description["val_cutoffs"]
    val = choose_split(DataSplits(*arguments, trained_on=[description]), "val")[1]
    assert np.array_equal(val.images.names, before.get_split("val").images.names)
    write_patients("x", range(0, 30), views=[7])
    after = DataSplits(*arguments, trained_on=[description], fold=fold)
    for name in ("train", "val"):
        assert set(before.get_split(name).groups) <= set(after.get_split(name).groups)
    assert not set(after.get_split("train").groups) & set(after.get_split("val").groups)


def test_shared_groups_are_reported_with_the_unseen_score():
    write_patients("x/train", range(6))
    write_patients("x/val", range(4, 8), views=[5, 6])
    dataset = DataSplits("folder", "x", 0.2)
    assert [problem[0] for problem in audit_dataset(dataset).problems] == [
        "group across splits"
    ] * 2
    val = dataset.get_split("val")
    predictions = np.where(val.shares_group, val.labels, 0)
    columns = np.arange(8), val.labels, np.ones(8), np.stack([predictions, 1 - predictions], axis=1)
    result = EvaluationResult(*columns, np.tile([0.6, 0.4], (8, 1)), np.zeros((8, 0)))
    metrics = result.compute_metrics() | compute_group_metrics(result, val)
    unseen = metrics["unseen_groups"]
    assert (metrics["top1"], metrics["group_count"]) == (0.75, 4)
    assert (unseen["top1"], unseen["count"], unseen["group_count"]) == (0.5, 4, 2)
    assert "unseen groups: top-1 50.00%" in describe_split(metrics, result, val.class_names)
    val_only_dataset = DataSplits("folder", "x/val", 0, trained_on=[dataset.describe()])
    assert choose_split(val_only_dataset, None)[1].shares_group.sum() == 4


def test_train_and_evaluate_write_the_unseen_score():
    write_patients("x/train", range(6))
    write_patients("x/val", range(4, 8), views=[5, 6])
    trained = run_job(
        "train",
        "a",
        *TINY,
        "data=folder",
        "data.root=x",
        "trainer.max_epochs=1",
        r"data.group_pattern='(p\d+)-'",
    )["val"]
    evaluated = run_job("evaluate", "b", "weights=a")["test"]
    for metrics in (trained, evaluated):
        counts = metrics["count"], metrics["group_count"], metrics["unseen_groups"]["count"]
        assert counts == (8, 4, 4)


def test_the_effective_count_lies_between_groups_and_images():
    ids = np.arange(600) // 6
    assert compute_effective_count(ids % 2 == 0, ids) == pytest.approx(100, rel=0.02)
    assert compute_effective_count(ids >= 0, ids) == 100
    assert compute_effective_count(np.arange(600) % 2 == 0, ids) == pytest.approx(600, rel=0.03)
    assert compute_effective_count(ids % 2 == 0, np.arange(600)) == 600
