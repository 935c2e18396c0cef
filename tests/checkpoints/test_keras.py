"""Models saved by Keras (see make_keras_files.py) must reproduce their outputs in Keras."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import vgg_lab
from vgg_lab.utils.errors import UserError

h5py = pytest.importorskip("h5py", reason="needs h5py, which has no build for Python 3.15")


@pytest.fixture(autouse=True)
def extract_keras_files(tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("keras_files.zip")) as archive:
        archive.extractall(tmp_path)


def compute_outputs(file, preprocessing):
    """Return the loaded model's outputs and the stored Keras outputs."""
    arrays = np.load("expected.npz")
    images = torch.from_numpy(arrays["images"]).permute(0, 3, 1, 2) / 255
    model = vgg_lab.load_model(file, preprocessing)
    assert model.preprocessing.size == 64
    return model(images), torch.from_numpy(arrays[file.partition(".")[0]])


@pytest.mark.parametrize("suffix", [".h5", ".weights.h5", ".keras"])
def test_vgg16_logits_match_keras(suffix):
    actual, expected = compute_outputs(f"vgg16{suffix}", "caffe")
    assert (expected[0] - expected[1]).abs().max() > 0.1
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)
    with pytest.raises(UserError, match="preprocessing=caffe"):
        vgg_lab.load_model(f"vgg16{suffix}")


@pytest.mark.parametrize("suffix", [".h5", ".weights.h5", ".keras"])
def test_a_nested_partly_frozen_backbone_with_a_sigmoid_becomes_two_classes(suffix):
    size = {"size": 64} if suffix == ".weights.h5" else {}
    actual, expected = compute_outputs(f"binary{suffix}", {"name": "0-1", **size})
    torch.testing.assert_close(actual.softmax(1)[:, 1:], expected, atol=1e-5, rtol=0)


def test_rescaling_and_batch_norm_require_the_model_config():
    for file in ("rescaled.h5", "rescaled.keras"):
        actual, expected = compute_outputs(file, None)
        torch.testing.assert_close(actual.softmax(1), expected, atol=1e-5, rtol=0)
    with pytest.raises(UserError, match=r"batch_normalization.*model\.save"):
        vgg_lab.load_model("rescaled.weights.h5", "0-255")


@pytest.mark.parametrize(
    ("layer_index", "change", "message"),
    [
        (2, {"config": {"strides": [2, 2]}}, "block1_conv2 has strides"),
        (2, {"config": {"padding": "valid"}}, "padding=valid"),
        (2, {"config": {"activation": "elu"}}, "the activation elu"),
        (2, {"config": {"activation": "linear"}}, "where conv, relu should follow"),
        (3, {"class_name": "AveragePooling2D"}, "block1_pool is of the class AveragePooling2D"),
        (3, {"class_name": "Lambda"}, "the class Lambda"),
        (3, {"inbound_nodes": [[["block1_conv1", 0, 0, {}]]]}, "branches at block1_pool"),
        (-1, {"config": {"activation": "sigmoid"}}, "the activation sigmoid"),
    ],
)
def test_unsupported_layers_are_rejected(layer_index, change, message):
    with h5py.File("vgg16.h5", "r+") as file:
        config = json.loads(file.attrs["model_config"])
        layer = config["config"]["layers"][layer_index]
        layer |= change | {"config": layer["config"] | change.get("config", {})}
        file.attrs["model_config"] = json.dumps(config)
    with pytest.raises(UserError, match=message):
        vgg_lab.load_model("vgg16.h5", "caffe")


def test_incomplete_or_truncated_files_are_rejected():
    with h5py.File("one.h5", "w") as file:
        file["block1_conv1/block1_conv1/kernel:0"] = np.zeros((3, 3, 3, 4), np.float32)
    with pytest.raises(UserError, match=r"not a complete Keras model.*only block1_conv1"):
        vgg_lab.load_model("one.h5")
    with h5py.File("vgg16.weights.h5", "r+") as file:
        del file["layers/conv2d_12"]
    with pytest.raises(UserError, match="Keras weights for 12 convolution"):
        vgg_lab.load_model("vgg16.weights.h5", "caffe")
    for name in ("vgg16.keras", "vgg16.h5"):
        Path(name).write_bytes(Path(name).read_bytes()[:-5000])
        with pytest.raises(UserError, match=f"{name} is corrupt"):
            vgg_lab.load_model(name, "caffe")


def test_tensors_are_not_read_from_other_files():
    Path("private").write_bytes(bytes(20))
    with h5py.File("vgg16.weights.h5", "r+") as file:
        del file["layers/dense_2/vars/1"]
        file.create_dataset("layers/dense_2/vars/1", (5,), "f4", external=[("private", 0, 20)])
    with pytest.raises(UserError, match="stored in external files"):
        vgg_lab.load_model("vgg16.weights.h5", "caffe")
