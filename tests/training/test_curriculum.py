from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from lightning import Callback

from tests.support import TINY, load_run_checkpoint, run_failing_command, run_job
from vgg_lab.data.batch import BatchIndices
from vgg_lab.data.datamodule import ImageDataModule
from vgg_lab.data.randomness import sample_weighted_indices

pytestmark = pytest.mark.usefixtures("skip_figures")

POOLED = [*TINY, "model.pool=max"]
RECORD_BATCHES = f"+callbacks.record._target_={__name__}.RecordBatches"


class RecordBatches(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        with Path("batches.txt").open("a") as file:
            print(trainer.current_epoch, batch.images.shape[2], *batch.indices.tolist(), file=file)


@given(
    strategies.lists(strategies.floats(0.01, 1), min_size=1, max_size=60),
    strategies.integers(0, 99),
)
def test_weighted_epoch_keeps_its_length_and_samples_an_image_at_most_twice(weights, epoch):
    count, order = len(weights), sample_weighted_indices(0, epoch, np.array(weights))
    assert len(set(order)) == len(order) == count and order.max() < 2 * count
    assert set(order[order >= count] - count) <= set(order)
    assert sorted(sample_weighted_indices(0, epoch, np.full(count, weights[0]))) == list(
        range(count)
    )


def test_sample_frequencies_follow_the_clipped_and_renormalized_weights():
    weights = np.array([100, 3, 2, 1, 1, 1.0])
    indices = np.concatenate(
        [sample_weighted_indices(0, epoch, weights) % 6 for epoch in range(2000)]
    )
    np.testing.assert_allclose(np.bincount(indices) / 2000, [2, 1.5, 1, 0.5, 0.5, 0.5], atol=0.04)


def test_repeated_sample_has_the_opposite_flip_and_an_independent_crop():
    request = BatchIndices(np.repeat(np.arange(20), 2), 3, is_repeat=np.tile([0, 1], 20))
    flipped, shifted = (
        ImageDataModule("digits", image_size=8, augment=augment)
        .build_crop_reader("train")[request]
        .images.float()
        for augment in ({"flip": "alternate", "shift": 0}, {"flip": False, "shift": 2})
    )
    torch.testing.assert_close(flipped[::2], flipped[1::2].flip(2), atol=1, rtol=0)
    assert (shifted[::2] != shifted[1::2]).flatten(1).any(1).sum() > 15


def test_input_size_increases_and_hard_images_are_oversampled():
    overrides = (
        "progressive_resizing=[0.5,0.75,1]",
        "repeat_hard_images=true",
        "trainer.max_epochs=3",
    )
    assert run_job("train", "a", *POOLED, *overrides, RECORD_BATCHES)["test"]["top1"] > 0.5
    batches = np.loadtxt("batches.txt", dtype=int)
    full_size = batches[-1, 1]
    assert {tuple(row) for row in batches[:, :2]} == {
        (0, full_size / 2),
        (1, full_size * 0.75),
        (2, full_size),
    }
    difficulty = load_run_checkpoint("a")["callbacks"]["HardImages"]["known"].numpy()
    first_epoch_counts, last_epoch_counts = (
        np.bincount(batches[batches[:, 0] == epoch, 2:].ravel(), minlength=len(difficulty))
        for epoch in (0, 2)
    )
    assert (first_epoch_counts.max(), last_epoch_counts.max(), first_epoch_counts.sum()) == (
        1,
        2,
        last_epoch_counts.sum(),
    )
    assert (
        difficulty[last_epoch_counts == 2].mean()
        > difficulty[last_epoch_counts == 1].mean()
        > difficulty[last_epoch_counts == 0].mean()
    )


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ("model.pool=flatten", "model.pool=flatten"),
        ("progressive_resizing=[0.05,1]", "gives input size 1,"),
        ("progressive_resizing=[1,0.5]", "must end in 1"),
        ("progressive_resizing=[16,32]", "progressive_resizing"),
        ("freeze=conv1_1", "freeze needs crops of one size"),
        ("trainer.max_epochs=-1 scheduler=constant", "trainer.max_steps"),
    ],
)
def test_invalid_progressive_resizing_is_rejected(overrides, expected_message):
    assert expected_message in run_failing_command(
        "train", *POOLED, "progressive_resizing=[0.5,1]", *overrides.split()
    )
