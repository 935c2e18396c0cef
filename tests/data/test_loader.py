import multiprocessing
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from scipy.stats import kstest
from torchvision.transforms import functional

import vgg_lab
from tests.support import generate_image, write_image_dataset, write_voc_dataset
from vgg_lab.data import randomness
from vgg_lab.data.batch import Batch, BatchIndices
from vgg_lab.data.datamodule import ImageDataModule
from vgg_lab.data.samplers import SequentialBatchSampler, TrainingBatchSampler
from vgg_lab.data.transforms.augmentation import Augmentation
from vgg_lab.data.transforms.batch_augmentation import augment_batch
from vgg_lab.utils.errors import UserError

counts, small_counts = strategies.integers(1, 60), strategies.integers(1, 4)


@given(counts, small_counts, small_counts, small_counts, strategies.integers(0, 3))
def test_global_batches_do_not_depend_on_ranks_or_accumulation(
    count, batch_size, world_size, accumulation_steps, start_step
):
    def list_batches(*layout):
        return list(
            TrainingBatchSampler(
                count,
                batch_size * world_size * accumulation_steps,
                7,
                lambda: (2, start_step),
                *layout,
            )
        )

    shards = [list_batches(rank, world_size, accumulation_steps) for rank in range(world_size)]
    assert {len(shard) for shard in shards} == {len(list_batches()) * accumulation_steps}
    for step, global_batch in enumerate(list_batches()):
        micro_batches = [
            batch
            for shard in shards
            for batch in shard[step * accumulation_steps :][:accumulation_steps]
        ]
        assert sorted(
            index for batch in micro_batches if batch.loss_weight for index in batch.indices
        ) == sorted(global_batch.indices)
        assert np.mean([batch.loss_weight for batch in micro_batches]) == pytest.approx(1)


@given(counts, counts, small_counts)
def test_evaluation_samples_every_image_once(count, batch_size, world_size):
    shards = [
        list(SequentialBatchSampler(count, batch_size, rank, world_size))
        for rank in range(world_size)
    ]
    assert len({len(shard) for shard in shards}) == 1
    assert sorted(
        index for shard in shards for batch in shard if batch.loss_weight for index in batch.indices
    ) == list(range(count))


def test_random_values_are_uniform_and_independent():
    random_values = np.hstack(
        [
            randomness.generate_uniform_samples(seed, epoch, np.arange(5000))
            for seed, epoch in ((0, 0), (0, 1), (1, 0))
        ]
    )
    assert min(kstest(column, "uniform").pvalue for column in random_values.T) > 1e-4
    assert np.abs(np.corrcoef(random_values.T) - np.eye(random_values.shape[1])).max() < 0.06


def test_crop_windows_follow_the_papers_distribution():
    random_values = randomness.generate_uniform_samples(0, 0, np.arange(4000))
    left, top, width, height = (
        Augmentation(scale=[256, 512]).sample_windows(random_values, 500, 375, 224, 256).T
    )
    assert np.array_equal(width, height) and left.min() >= 0 <= top.min()
    assert (left + width).max() <= 500.001 and (top + height).max() <= 375.001
    for fraction in ((224 * 375 / width - 255.5) / 257, left / (500 - width)):
        assert kstest(fraction, "uniform").statistic < 0.03


# The second size is decoded at reduced resolution.
@pytest.mark.parametrize("size", [(300, 200), (1500, 2000)])
def test_a_crop_from_a_file_matches_torchvision(size):
    Path("x/a").mkdir(parents=True)
    image = generate_image(0, size)
    image.save("x/a/0.jpg", quality=95)
    augment = Augmentation(scale=[80, 160], flip="alternate")
    crops = vgg_lab.ImageDataModule(
        "folder", "x", image_size=64, augment=augment
    ).build_crop_reader("train")
    for epoch in range(4):
        request = BatchIndices(np.array([0]), epoch)
        left, top, window_size, _ = augment.sample_windows(
            crops.generate_uniforms(request), *size, 64, 73
        )[0]
        scale = 64 / window_size
        scaled = functional.resize(image, round(min(size) * scale))
        expected = functional.crop(scaled, round(top * scale), round(left * scale), 64, 64)
        expected = np.array(expected, dtype=int)[:, :: -1 if epoch % 2 else 1]
        assert np.abs(crops[request].images[0].numpy() - expected).mean() < 1.5


def test_resident_crops_are_exact_shifts_and_flips_that_differ_by_sample_and_epoch():
    data = vgg_lab.ImageDataModule("digits", image_size=8, augment={"shift": 1, "flip": True})
    padded = torch.nn.functional.pad(data.sample(64).images, (1, 1, 1, 1), "replicate")
    views = [padded[:, :, y : y + 8, x : x + 8] for y in range(3) for x in range(3)]
    views = torch.stack(views + [view.flip(3) for view in views])
    best_matches = [
        (views - data.sample(64, epoch).images).abs().amax((2, 3, 4)).min(0) for epoch in (0, 1)
    ]
    assert best_matches[0].values.max() < 1e-5 and len(best_matches[0].indices.unique()) > 12
    assert (best_matches[0].indices != best_matches[1].indices).float().mean() > 0.7


@pytest.mark.parametrize("augment", [Augmentation(mixup=1), Augmentation(cutmix=1)])
def test_mixed_label_weights_match_the_pixel_fractions(augment):
    labels = torch.arange(40) % 2
    batch = Batch(labels.float()[:, None, None, None].repeat(1, 3, 16, 16), labels, labels)
    augment_batch(batch, augment, randomness.generate_uniform_samples(0, 0, np.arange(40)))
    expected = batch.mix_lambda * labels + (1 - batch.mix_lambda) * batch.partner_labels
    torch.testing.assert_close(batch.images.mean((1, 2, 3)), expected)
    assert batch.mix_lambda.std() > 0.1


def test_color_shift_and_cutout():
    batch = Batch(torch.zeros(2000, 3, 8, 8), torch.zeros(2000), torch.zeros(2000))
    random_values = randomness.generate_uniform_samples(0, 0, np.arange(2000))
    augment_batch(batch, Augmentation(color=0.1), random_values)
    assert torch.linalg.eigvalsh(batch.images[:, :, 0, 0].T.cov()).sqrt().tolist() == pytest.approx(
        [0.00045, 0.00188, 0.02175], rel=0.1
    )
    augment_batch(batch, Augmentation(cutout=4), random_values)
    areas = (batch.images[:, 0] == 0.5).sum((1, 2))
    assert (areas.min(), areas.max()) == (4, 16)


@pytest.mark.parametrize(
    "augment", [{"area": [0.3, 2.5], "flip": True}, {"scale": [40, 64], "flip": True}, {"shift": 5}]
)
def test_boxes_follow_every_crop_scale_and_flip(tmp_path, augment):
    write_voc_dataset(tmp_path / "voc", count=24, size=(128, 96))
    data = vgg_lab.ImageDataModule("boxes", "voc", image_size=32, augment=augment, val_fraction=0)
    for epoch in (None, 0, 1):
        batch = data.sample(24, epoch)
        for image, box in zip(batch.images, batch.boxes, strict=True):
            rows, columns = (image.amax(0) > 0.37).nonzero().T
            if len(rows):
                pixel_box = torch.stack(
                    [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
                )
                assert (box * 32 - pixel_box).abs().max() <= 1


def test_spawned_workers_give_the_same_batches(image_directory):
    def load_batches(num_workers):
        data = vgg_lab.ImageDataModule(
            "folder", image_directory, image_size=16, batch_size=8, num_workers=num_workers
        )
        return [tuple(batch) for batch in data.train_dataloader()]

    original_method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        torch.testing.assert_close(load_batches(1), load_batches(0), atol=0, rtol=0)
    finally:
        multiprocessing.set_start_method(original_method, force=True)


@pytest.mark.parametrize("source", ["digits", "imagenet", "boxes"])
def test_the_crop_reader_can_be_pickled(source, tmp_path):
    write_image_dataset("x/train", 2)
    write_voc_dataset(tmp_path / "x", count=4)
    crops = vgg_lab.ImageDataModule(source, None if source == "digits" else "x").build_crop_reader(
        "train"
    )
    request = BatchIndices(np.array([0, 1]), 0)
    assert torch.equal(pickle.loads(pickle.dumps(crops))[request].images, crops[request].images)


def test_a_worker_reports_an_unreadable_file_in_one_line():
    (write_image_dataset("x", 2) / "red" / "0.png").write_text("invalid")
    data = vgg_lab.ImageDataModule("folder", "x", val_fraction=0, num_workers=1)
    with pytest.raises(UserError, match=r"^Cannot read x/red/0.png[^\n]*$"):
        list(data.train_dataloader())


def test_an_automatic_shift_is_two_pixels_for_ten_epochs_and_then_four():
    def sample_crops(shift, epoch):
        return ImageDataModule("digits", augment={"shift": shift}).sample(20, epoch).images

    assert torch.equal(sample_crops("auto", 9), sample_crops(2, 9))
    assert torch.equal(sample_crops("auto", 10), sample_crops(4, 10))
    assert not torch.equal(sample_crops(2, 10), sample_crops(4, 10))
