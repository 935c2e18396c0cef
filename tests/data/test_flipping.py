"""`data.augment.flip=auto`, and horizontal flips at test time."""

import logging
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps
from torchvision.transforms import v2

import vgg_lab
from tests.support import build_small_model, generate_image
from vgg_lab.data.images import ArrayImages
from vgg_lab.data.split import Split
from vgg_lab.data.transforms.flip_detection import find_oriented_classes, has_flip_transform
from vgg_lab.deploy.features import DescriptorExtractor
from vgg_lab.evaluation.predictor import Predictor
from vgg_lab.models.preprocessing import Preprocessing
from vgg_lab.utils.hardware import choose_hardware


def draw_arrow(rng):
    image = Image.fromarray(rng.integers(150, 256, (64, 64, 3), dtype=np.uint8))
    (x, y), draw = rng.integers(14, 50, 2), ImageDraw.Draw(image)
    draw.line([x - 12, y, x, y], fill="black", width=4)
    draw.polygon([(x, y - 10), (x + 12, y), (x, y + 10)], fill="black")
    return image


def draw_texture(rng):
    return generate_image(rng.integers(2**32), (64, 64))


def draw_left_marker(rng):
    image, x, y = draw_texture(rng), rng.integers(0, 24), rng.integers(0, 58)
    ImageDraw.Draw(image).ellipse([x, y, x + 6, y + 6], fill="red")
    return image


def build_split(draw_pair, count, other_class_count=0):
    """Build a split in which class "b" is class "a" flipped. Other classes are symmetric."""
    rng = np.random.default_rng(0)
    images = [draw_pair(rng) for _ in range(count)]
    images += [ImageOps.mirror(draw_pair(rng)) for _ in range(count)]
    images += [draw_texture(rng) for _ in range(count * other_class_count)]
    names = ["a", "b", *map(str, range(other_class_count))]
    arrays = ArrayImages(np.stack(images), np.arange(len(images)), "arrays")
    return Split(arrays, np.arange(len(images)) // count, names)


def build_datamodule(draw_pair, **keys):
    split = build_split(draw_pair, 20)
    np.savez("set.npz", x_train=split.images.pixels, y_train=split.labels)
    return vgg_lab.ImageDataModule("folder", "set.npz", image_size=16, num_workers=0, **keys)


@pytest.mark.parametrize(
    ("draw_pair", "count", "other_class_count", "expected"),
    [
        (draw_arrow, 8, 0, ["a", "b"]),
        (draw_arrow, 12, 30, ["a", "b"]),
        (draw_left_marker, 30, 0, ["a", "b"]),
        (draw_texture, 60, 3, []),
        (draw_texture, 1, 3, []),
    ],
)
def test_oriented_classes_are_detected(draw_pair, count, other_class_count, expected):
    assert find_oriented_classes(build_split(draw_pair, count, other_class_count)) == expected


def test_digits_are_oriented_and_no_random_state_changes():
    split, state = vgg_lab.ImageDataModule("digits").get_split("train"), torch.get_rng_state()
    assert {"2", "3", "7"} <= set(find_oriented_classes(split))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("draw_pair", "keys", "expected_flip", "expected_log"),
    [
        (draw_arrow, {}, False, "Mirroring is off"),
        (draw_texture, {}, True, "Mirroring is on"),
        (draw_texture, {"augment": {"flip": "auto", "views": 2}}, "alternate", "Mirroring is on"),
        (draw_arrow, {"augment": {"flip": True}}, True, ""),
        (draw_texture, {"augment": {"flip": False}}, False, ""),
    ],
)
def test_the_flip_is_logged_and_stored(draw_pair, keys, expected_flip, expected_log, caplog):
    data, model = build_datamodule(draw_pair, **keys), build_small_model(classes=2)
    with caplog.at_level(logging.INFO, "vgg_lab.data.datamodule"):
        data.match_model(model, is_training=True)
    assert data.build_crop_reader("train").augment.flip == expected_flip
    assert model.preprocessing.trained_with_flip == bool(expected_flip)
    assert expected_log in caplog.text and ("Mirroring" in caplog.text) == bool(expected_log)


def test_a_resumed_run_keeps_its_flip():
    description = build_datamodule(draw_texture).describe()
    resumed = build_datamodule(draw_arrow)
    resumed.restore(description)
    assert resumed.augment.flip is True


def test_a_flip_in_user_transforms_is_stored():
    transforms, model = [v2.Compose([v2.RandomHorizontalFlip()])], build_small_model(classes=2)
    build_datamodule(draw_texture, augment={}, transforms=transforms).match_model(model, True)
    assert model.preprocessing.trained_with_flip
    assert not has_flip_transform([v2.RandomVerticalFlip(), v2.RandomHorizontalFlip(p=0)])


def test_missing_preprocessing_fields_get_legacy_defaults():
    saved = {key: asdict(Preprocessing(16, 18))[key] for key in ("size", "resize", "mean", "std")}
    loaded = Preprocessing(**saved)
    assert loaded.trained_with_flip
    assert (loaded.resize_mode, loaded.interpolation) == ("crop", "bilinear")


def build_model(trained_with_flip):
    model = build_small_model()
    model.preprocessing = replace(
        model.preprocessing, resize=16, resize_mode="stretch", trained_with_flip=trained_with_flip
    )
    return model


def predict_probabilities(models, protocol, image):
    predictor = Predictor(models, choose_hardware("cpu", precision="32-true"), protocol)
    return predictor([predictor.prepare(image)]).scores.exp()


@pytest.mark.parametrize("protocol", ["dense", "multicrop", "both"])
def test_every_ensemble_member_flips_only_if_it_was_trained_with_flips(protocol):
    image, oriented, symmetric = generate_image(0, (32, 16)), build_model(False), build_model(True)
    unflipped, flipped = (
        predict_probabilities([oriented], "center", view)
        for view in (image, ImageOps.mirror(image))
    )
    assert not torch.allclose(unflipped, flipped, atol=0.01)
    for models, expected in (
        ([oriented], unflipped),
        ([symmetric], (unflipped + flipped) / 2),
        ([oriented, symmetric], (3 * unflipped + flipped) / 4),
    ):
        actual = predict_probabilities(models, protocol, image)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("trained_with_flip", [False, True])
def test_six_views_and_descriptors_flip_only_if_trained_with_flips(trained_with_flip):
    model, pixels = build_model(trained_with_flip), np.asarray(generate_image(0, (16, 16)))
    # With equal rows, the diagonal shifts of an image and of its mirror image correspond.
    image = Image.fromarray(pixels[:1].repeat(16, axis=0))
    views, descriptor = (image, ImageOps.mirror(image)), DescriptorExtractor(model, "average", None)
    probabilities = [predict_probabilities([model], "six_views", view) for view in views]
    features = descriptor([descriptor.prepare(view) for view in views], torch.device("cpu"))
    assert torch.allclose(*probabilities, atol=1e-4) == trained_with_flip
    assert torch.allclose(*features["descriptor"], atol=1e-4) == trained_with_flip
