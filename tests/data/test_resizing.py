"""`data.resize_mode`: its default, and its use in training, testing and export."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.strategies import SingleDeviceStrategy
from PIL import Image

import vgg_lab
from tests.support import build_small_model, generate_image, run_job, write_image_dataset
from vgg_lab.builders.model import resolve_model_spec
from vgg_lab.checkpoints.migrations import apply_legacy_defaults
from vgg_lab.config.composition import get_group_defaults
from vgg_lab.config.data import DataConfig
from vgg_lab.data.preprocessing import match_teachers, resolve_preprocessing
from vgg_lab.data.transforms.resize import ResizePolicy, to_float_batch
from vgg_lab.deploy.formats import build_metadata
from vgg_lab.evaluation.protocols import get_eval_transform
from vgg_lab.models.preprocessing import Preprocessing
from vgg_lab.training.distillation import Distillation
from vgg_lab.utils.errors import UserError

CROPPING = Preprocessing(224, 256)
PADDING = Preprocessing(64, 64, resize_mode="pad")


def build_data_config(source, **keys):
    return DataConfig(**get_group_defaults("data", source) | keys)


def build_model(resize_mode, resize=16, **fields):
    model = build_small_model()
    model.preprocessing = replace(
        model.preprocessing, resize=resize, resize_mode=resize_mode, **fields
    )
    model.has_default_preprocessing = False
    return model


@pytest.mark.parametrize(
    ("source", "keys", "weights", "expected"),
    [
        ("folder", {}, None, (96, 96, "stretch")),
        ("folder", {}, CROPPING, (224, 224, "stretch")),
        ("folder", {}, PADDING, (64, 64, "pad")),
        ("folder", {"resize_mode": "pad"}, CROPPING, (224, 224, "pad")),
        ("folder", {"resize_mode": "crop"}, PADDING, (64, 73, "crop")),
        ("folder", {"resize_mode": None}, CROPPING, (224, 256, "crop")),
        ("folder", {"resize": 120}, None, (96, 120, "crop")),
        ("dataset", {"image_size": 32}, None, (32, 32, "stretch")),
        ("boxes", {}, CROPPING, (224, 224, "stretch")),
        ("imagenet", {}, PADDING, (224, 256, "crop")),
        ("cifar10", {}, None, (32, 32, "crop")),
    ],
)
def test_the_resolved_geometry(source, keys, weights, expected):
    resolved = resolve_preprocessing(build_data_config(source, **keys), weights)
    assert (resolved.size, resolved.resize, resolved.resize_mode) == expected


def test_boxes_reject_other_resize_modes():
    with pytest.raises(UserError, match="resize_mode=pad"):
        build_data_config("boxes", resize_mode="pad")


def write_marked_images(container, width, height):
    """Write dark images with a red marker in each corner, and return the datamodule's kwargs."""
    pixels = np.random.default_rng(0).integers(0, 60, (12, height, width, 3), dtype=np.uint8)
    for rows in (slice(height // 8), slice(-(height // 8), None)):
        for columns in (slice(width // 16), slice(-(width // 16), None)):
            pixels[:, rows, columns] = (255, 0, 0)
    labels = np.arange(len(pixels)) % 2
    if container == "dataset":
        return {"source": "dataset", "train": list(zip(pixels, labels.tolist(), strict=True))}
    if container == "arrays":
        np.savez("set.npz", x_train=pixels, y_train=labels)
        return {"source": "folder", "root": "set.npz"}
    for index, label in enumerate(labels):
        Path(f"set/class{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[index]).save(f"set/class{label}/{index}.png")
    return {"source": "folder", "root": "set"}


@pytest.mark.parametrize("container", ["files", "arrays", "dataset"])
@pytest.mark.parametrize(
    ("resize_mode", "image_size"),
    [("auto", (128, 72)), ("auto", (32, 320)), ("auto", (64, 64)), ("pad", (128, 72))],
)
def test_every_view_has_all_four_corners(container, resize_mode, image_size):
    keys = write_marked_images(container, *image_size)
    data = vgg_lab.ImageDataModule(**keys, image_size=48, resize_mode=resize_mode, val_fraction=0)
    for epoch in (None, 0, 1, 2):
        images = data.sample(12, epoch).images
        redness = (images[:, 0] - images[:, 1]).unsqueeze(1)
        assert torch.nn.functional.adaptive_max_pool2d(redness, 2).min() > 0.6


@pytest.mark.parametrize("resize_mode", ["stretch", "pad"])
@pytest.mark.parametrize("image_size", [(53, 31), (30, 47), (400, 3)])
def test_unaugmented_training_crops_equal_test_views(resize_mode, image_size):
    dataset = [(generate_image(seed, image_size), seed % 2) for seed in range(4)]
    data = vgg_lab.ImageDataModule(
        "dataset", train=dataset, image_size=16, resize_mode=resize_mode, val_fraction=0
    )
    torch.testing.assert_close(data.sample(4, 0).images, data.sample(4).images, atol=0.01, rtol=0)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("crop_pct", [0.875, 1.0])
def test_timm_models_use_the_timm_transform(crop_mode, crop_pct, monkeypatch):
    import timm

    config = timm.get_pretrained_cfg("resnet18.a1_in1k")
    config = replace(config, crop_mode=crop_mode, crop_pct=crop_pct)
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda name: config)
    model = {"_target_": "timm.create_model", "name": "resnet18.a1_in1k", "pretrained": True}
    preprocessing = resolve_model_spec(model, build_data_config("imagenet")).preprocessing
    timm_transform = timm.data.create_transform(
        **timm.data.resolve_data_config(pretrained_cfg=config.to_dict()), normalize=False
    )
    eval_transform = get_eval_transform(
        SimpleNamespace(preprocessing=preprocessing, task_name="multiclass")
    )
    for shape in ((150, 200, 3), (300, 200, 3)):
        # Mid-range noise: bicubic overshoot is clipped differently when only a box is resampled.
        image = Image.fromarray(np.random.default_rng(0).integers(64, 192, shape, dtype=np.uint8))
        assert (
            eval_transform(image).permute(2, 0, 1).int() - timm_transform(image)
        ).abs().max() <= 2
    user_preprocessing = resolve_model_spec(model, build_data_config("folder")).preprocessing
    assert user_preprocessing.interpolation == "bicubic"
    assert user_preprocessing.resize == user_preprocessing.size
    assert user_preprocessing.resize_mode != "crop"


@pytest.mark.parametrize("resize", [16, 20])
@pytest.mark.parametrize("resize_mode", ["crop", "stretch", "pad"])
def test_the_export_snippet_follows_the_metadata(resize_mode, resize):
    model = build_model(resize_mode, resize, interpolation="bicubic")
    page = (Path(__file__).parents[2] / "docs" / "export.md").read_text("utf-8")
    snippet = page[page.index("size, resize = ") : page.index("(logits,) = ")]
    (image := generate_image(0, (53, 31))).save("photo.jpg", "PNG")
    namespace = {"meta": build_metadata(model, None)}
    exec(f"import json, numpy as np\nfrom PIL import Image, ImageOps\n{snippet}", namespace)
    np.testing.assert_allclose(
        namespace["pixels"] * 255, get_eval_transform(model)(image), atol=1e-3
    )


def test_trained_weights_are_scored_with_their_stored_preprocessing():
    data = vgg_lab.ImageDataModule("folder", write_image_dataset("images", 2), image_size=16)
    model = build_model("crop", 18)
    data.match_model(model, is_training=False)
    assert (data.preprocessing.resize_mode, data.preprocessing.resize) == ("crop", 18)
    data.match_model(model, is_training=True)
    assert (model.preprocessing.resize_mode, model.preprocessing.resize) == ("stretch", 16)


def test_a_new_model_with_a_user_loader_uses_no_crop_and_no_flip():
    model = build_small_model()
    model.record_external_loader()
    expected = Preprocessing(16, 16, resize_mode="stretch", trained_with_flip=False)
    assert model.preprocessing == expected


def test_every_cached_teacher_uses_its_stored_preprocessing():
    dataset = [(generate_image(seed, (48, 16)), seed % 3) for seed in range(6)]
    data = vgg_lab.ImageDataModule("dataset", train=dataset, image_size=16, val_fraction=0)
    teachers = [build_model(resize_mode) for resize_mode in ("pad", "crop", "crop")]
    distillation, strategy = Distillation(teachers, 1.0, 1.0, cache=True), SingleDeviceStrategy()
    trainer = SimpleNamespace(
        strategy=strategy,
        precision_plugin=strategy.precision_plugin,
        is_global_zero=False,
        world_size=1,
    )
    distillation.store(data, trainer)
    expected = sum(
        model(
            to_float_batch(torch.stack([get_eval_transform(model)(image) for image, _ in dataset]))
        ).softmax(1)
        for model in teachers
    )
    losses = distillation(None, (expected / 3).log(), torch.zeros(6), torch.arange(6))
    assert losses.abs().max() < 1e-5
    assert match_teachers(build_data_config("folder"), [PADDING]).resize_mode == "pad"


def test_a_sweep_of_release_0_4_0_keeps_its_defaults():
    current = get_group_defaults("data", "folder")
    legacy = current | {"augment": current["augment"] | {"area": [0.4, 1.0], "flip": True}}
    del legacy["resize_mode"]
    for name, stored in (("old", legacy), ("new", current)):
        Path(name, "job").mkdir(parents=True)
        Path(name, "job", "config.yaml").write_text(yaml.safe_dump({"data": stored}))
        Path(name, "job", "result.json").write_text(json.dumps({"status": "interrupted"}))
    assert apply_legacy_defaults(current, [], Path("old")) == legacy | {"resize_mode": None}
    assert apply_legacy_defaults(current, [], Path("new")) == current
    assert apply_legacy_defaults(current, [], Path("missing")) == current


def test_a_run_stores_its_mode_and_predicts_with_it(image_directory):
    arguments = "data=folder data.image_size=8 data.resize_mode=pad data.augment.flip=false"
    arguments += " model.layers=[4] model.hidden=[] trainer.max_epochs=1 trainer.precision=32"
    run_job("train", "run", *arguments.split(), f"data.root={image_directory}")
    model, image = vgg_lab.load_model("run"), generate_image(0, (40, 10))
    assert not model.preprocessing.trained_with_flip
    pixels = ResizePolicy("pad", pad_color=(124, 116, 104)).resize_uncropped(image, 8)
    expected = model(to_float_batch(pixels[None])).softmax(1).max().item()
    assert model.predict(image).probability == pytest.approx(expected, abs=0.01)
