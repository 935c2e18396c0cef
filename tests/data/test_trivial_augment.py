import numpy as np
import pytest
import torch
from sklearn.datasets import load_sample_image
from torchvision.transforms import v2

from tests.support import run_failing_command
from vgg_lab.data import randomness
from vgg_lab.data.datamodule import ImageDataModule
from vgg_lab.data.transforms.trivial_augment import LEVELS, OPERATIONS, apply_trivial_augment

REFERENCE = v2.TrivialAugmentWide()


@pytest.mark.parametrize("size", [32, 57])
def test_every_operation_and_level_in_one_batch_matches_torchvision(size):
    assert list(OPERATIONS) == list(REFERENCE._AUGMENTATION_SPACE)
    pixels = torch.from_numpy(
        load_sample_image("china.jpg")[::7, ::7][:size, :size].copy()
    ).permute(2, 0, 1)
    random_values, expected = [], []
    for operation_index, (name, (magnitudes, signed)) in enumerate(
        REFERENCE._AUGMENTATION_SPACE.items()
    ):
        values = magnitudes(LEVELS, size, size)
        for level, sign in ((0, 1), (4, -1), (11, 1), (19, -1), (29, 1)):
            random_values.append(
                [(operation_index + 0.5) / 14, 0.5 + sign * (level + 0.5) / LEVELS / 2]
            )
            value = 0 if values is None else float(values[level]) * (sign if signed else 1)
            transformed = REFERENCE._apply_image_or_video_transform(
                pixels, name, value, REFERENCE.interpolation, REFERENCE._fill
            )
            expected.append((name, transformed / 255))
    images = (pixels / 255).repeat(len(random_values), 1, 1, 1)
    apply_trivial_augment(images, np.array(random_values))
    for image, (name, expected_image) in zip(images, expected, strict=True):
        # torchvision rounds to uint8, and nearest-neighbor ties can resolve differently.
        assert ((image - expected_image).abs() > 2 / 255).float().mean() < 0.01, name


def test_augmentation_does_not_depend_on_the_batch_size():
    data = ImageDataModule("digits", augment={"trivial": True, "color": 0.1})
    small_batch, large_batch = data.sample(9, epoch=1), data.sample(200, epoch=1)
    torch.testing.assert_close(small_batch.images, large_batch.images[:9])
    baseline = ImageDataModule("digits", augment={"color": 0.1}).sample(200, epoch=1)
    assert (
        0.7
        < ((baseline.images - large_batch.images).abs().amax((1, 2, 3)) > 0.01).float().mean()
        < 0.95
    )


def test_random_values_match_release_0_2_0_and_are_unique():
    random_values = randomness.generate_uniform_samples(3, 1, np.arange(1000))
    assert random_values[999, 13] == 0.13059276491127914
    assert len(np.unique(random_values)) == random_values.size


def test_localization_rejects_trivial_augment():
    assert "trivial" in run_failing_command(
        "train", "experiment=localize", "data.augment.trivial=true"
    )
