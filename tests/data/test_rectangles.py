"""Inputs whose height and width differ."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import vgg_lab
from tests.support import build_small_model, generate_image, write_image_dataset
from vgg_lab.data.transforms.resize import ResizePolicy
from vgg_lab.deploy import onnx_pipeline
from vgg_lab.models.preprocessing import Preprocessing

MODES = ["crop", "stretch", "pad"]
AUGMENTATIONS = [
    {"area": "auto", "trivial": True, "cutout": 3},
    {"area": [0.5, 1], "cutmix": 1.0, "flip": True},
    {"scale": [8, 12], "shift": 1},
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("source", ["directory", "arrays.npz"])
def test_training_crops_have_the_shape_and_match_evaluation(source, mode):
    write_image_dataset("directory", 2)
    pixels = np.stack([generate_image(index, (30, 20)) for index in range(6)])
    np.savez("arrays.npz", x=pixels, y=np.arange(6) % 2)
    keys = {"image_size": [8, 20], "resize": 8, "resize_mode": mode, "val_fraction": 0}
    for augment in AUGMENTATIONS:
        data = vgg_lab.ImageDataModule("folder", source, augment=augment, **keys)
        assert data.sample(6, epoch=0).images.shape == (6, 3, 8, 20)
    data = vgg_lab.ImageDataModule("folder", source, augment={}, **keys)
    assert (data.sample(6, epoch=0).images - data.sample(6).images).abs().mean() < 0.03


@pytest.mark.parametrize("pool", ["flatten", "multiscale"])
def test_the_plan_and_every_protocol_follow_the_shape(pool):
    model = build_small_model([8, "M", 8, "M"], size=(8, 24), pool=pool)
    outputs = model.taps(torch.rand(2, 3, 8, 24), list(model.plan))
    assert {k: v.shape[1:] for k, v in outputs.items()} == {
        k: v.shape for k, v in model.plan.items()
    }
    image = Image.new("RGB", (50, 40), (200, 30, 90))
    expected = model.predict(image).probability
    for protocol in ("six_views", "multicrop", "dense"):
        actual = model.predict(image, protocol, scales=None if protocol == "dense" else [8, 10])
        assert actual.probability == pytest.approx(
            expected, abs=0.5 if protocol == "dense" else 1e-2
        )


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("mode", MODES)
def test_onnx_resizing_matches_the_evaluation_transform(mode, interpolation):
    import onnx
    import onnxruntime

    preprocessing = Preprocessing((16, 40), 19, resize_mode=mode, interpolation=interpolation)
    nodes, constants = onnx_pipeline._build_resizing(preprocessing)
    graph = onnx.parser.parse_graph(
        f"g (uint8[h, w, 3] image) => (float[1, 3, 16, 40] images) {{{' '.join(nodes)}}}"
    )
    graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items()
    )
    model = onnx.helper.make_model_gen_version(
        graph, opset_imports=[onnx.helper.make_opsetid("", 18)]
    )
    Path("resize.onnx").write_bytes(model.SerializeToString())
    session = onnxruntime.InferenceSession("resize.onnx")
    for size in [(7, 5), (333, 101), (64, 257), (48, 19), (500, 30)]:
        noise = np.random.default_rng(0).integers(64, 192, (*size[::-1], 3), np.uint8)
        policy = ResizePolicy.from_preprocessing(preprocessing)
        expected = policy.resize_center(Image.fromarray(noise), (16, 40), 19).numpy()
        actual = session.run(None, {"image": noise})[0][0].transpose(1, 2, 0) * 255
        assert np.abs(actual - expected).max() < 1.01, size
