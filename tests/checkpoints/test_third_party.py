"""Third-party VGG checkpoints either load with identical outputs or are rejected."""

import argparse
import sys
import types
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import Dropout, Linear, ReLU, Sequential
from torchvision.models.vgg import make_layers
from torchvision.transforms.functional import normalize

import vgg_lab
from tests.support import (
    TINY,
    read_csv_rows,
    run_failing_command,
    run_job,
    save_model,
    write_image_dataset,
)
from vgg_lab.checkpoints.converters.foreign import to_torchvision
from vgg_lab.models.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from vgg_lab.utils.errors import UserError

LAYERS = [6, "M", 6, "M", 8, 8, "M", 8, 8, "M", 8, 8, "M"]
FLAT_DIM = 8 * 2 * 2  # flattened backbone output for input size 64


def build_reference_model(classifier, features=None, **extra_modules):
    """Build a torchvision-style model whose output depends on every layer."""
    torch.manual_seed(0)
    children = {
        "features": features or make_layers(LAYERS),
        **extra_modules,
        "flatten": nn.Flatten(),
    }
    model = Sequential(OrderedDict(children, classifier=classifier))
    for tensor in model.parameters():
        nn.init.kaiming_normal_(tensor) if tensor.ndim > 1 else nn.init.uniform_(tensor, 0.1, 0.5)
    for module in model.modules():
        if hasattr(module, "running_var"):
            module.running_var.uniform_(0.5, 2)
            module.running_mean.normal_(0, 0.2)
    return model.eval()


def build_head(class_count=3, in_features=FLAT_DIM):
    hidden = [Linear(in_features, 16), ReLU(), Dropout(), Linear(16, 16), ReLU(), Dropout()]
    return Sequential(*hidden, Linear(16, class_count))


def build_sequential(**layers):
    return Sequential(OrderedDict(layers))


def save_and_load(checkpoint, preprocessing="torchvision", **options):
    torch.save(checkpoint, "model.pth", **options)
    return vgg_lab.load_model("model.pth", preprocessing)


def assert_same_outputs(loaded, reference, size=64):
    assert loaded.preprocessing.size == size
    images = torch.rand(3, 3, size, size)
    expected = reference(normalize(images, IMAGENET_MEAN, IMAGENET_STD))
    torch.testing.assert_close(loaded(images), expected, atol=1e-4, rtol=1e-4)


HEADS = {
    "one layer": lambda: Linear(FLAT_DIM, 3),
    "appended with no ReLU": lambda: build_head(1000).append(Linear(1000, 10)),
    "appended with a ReLU": lambda: build_head(1000).extend([ReLU(), Dropout(), Linear(1000, 2)]),
    "nested": lambda: build_head()[:6].append(Sequential(Linear(16, 8), ReLU(), Linear(8, 2))),
    "nested dropout": lambda: build_head()[:6].append(Sequential(Dropout(), Linear(16, 2))),
    "dropout first": lambda: Sequential(Dropout(), *build_head()),
    "named": lambda: build_sequential(
        fc1=Linear(FLAT_DIM, 8), relu=ReLU(), drop=Dropout(), fc2=Linear(8, 2)
    ),
    "batch norm": lambda: Sequential(Linear(FLAT_DIM, 8), nn.BatchNorm1d(8), ReLU(), Linear(8, 2)),
    "deep": lambda: Sequential(*build_head(16), ReLU(), *build_head(4, 16)),
    "no bias": lambda: Linear(FLAT_DIM, 3, bias=False),
}


@pytest.mark.parametrize("head", HEADS)
def test_heads_of_any_depth_and_naming_load(head):
    reference = build_reference_model(HEADS[head]())
    assert_same_outputs(save_and_load(reference.state_dict()), reference)
    # safetensors sorts the keys and drops the state dict's `_metadata`.
    safetensors.torch.save_file(reference.state_dict(), "model.safetensors")
    assert_same_outputs(vgg_lab.load_model("model.safetensors", "torchvision"), reference)


def test_no_relu_is_inserted_when_only_the_shapes_match_torchvision():
    reference = build_reference_model(
        build_head(1000, in_features=8 * 7 * 7).append(Linear(1000, 10))
    )
    assert_same_outputs(save_and_load(reference.state_dict()), reference, size=224)


def test_backbones_with_nested_stages_load():
    layers = make_layers([6, "M"] * 4 + [8, "M"], batch_norm=True)
    stages = [Sequential(*layers[index : index + 4]) for index in range(0, 20, 4)]
    split_stages = [module for stage in stages for module in (Sequential(*stage[:3]), stage[3])]
    for features in (stages, split_stages):
        reference = build_reference_model(Linear(8, 3), Sequential(*features))
        assert_same_outputs(save_and_load(reference.state_dict()), reference, size=32)


def patch_backbone(index, *modules):
    layers = list(make_layers(LAYERS))
    return Sequential(*layers[:index], *modules, *layers[index + 1 :])


@pytest.mark.parametrize(
    ("head", "features", "message"),
    [
        (build_head(1000).extend([Dropout(), Linear(1000, 2)]), None, "whether a ReLU runs"),
        (build_sequential(fc1=Linear(FLAT_DIM, 8), fc2=Linear(8, 2)), None, "whether a ReLU runs"),
        (
            build_sequential(a=Linear(FLAT_DIM, 8), drop=Dropout(), b=Linear(8, 2)),
            None,
            "whether a ReLU runs",
        ),
        (
            build_sequential(a=Linear(FLAT_DIM, 8), tanh=nn.Tanh(), b=Linear(8, 2)),
            None,
            "the module tanh",
        ),
        (nn.ModuleList([Linear(FLAT_DIM, 8), Linear(8, 2)]), None, "whether a ReLU runs"),
        (Sequential(Linear(FLAT_DIM, 8), ReLU(), nn.BatchNorm1d(8), Linear(8, 2)), None, "whether"),
        (build_head(), patch_backbone(7), "where conv, relu should follow"),
        (build_head(), patch_backbone(7, ReLU(), Dropout()), "6 pools.*input size"),
        (build_head(), patch_backbone(1, ReLU(), nn.LocalResponseNorm(5)), "what runs between"),
        (build_head(), patch_backbone(1, nn.GroupNorm(2, 6), ReLU()), "features.1 is not a conv"),
        (build_head(), patch_backbone(1, ReLU(), nn.BatchNorm2d(6)), "conv, norm, relu should"),
        (build_head(), patch_backbone(0, nn.Conv2d(1, 6, 3)), r"shape \[1, 3, 3\]"),
        (build_head(), patch_backbone(0, nn.Conv2d(3, 6, 7, 2)), r"shape \[3, 7, 7\]"),
        (
            build_head(),
            Sequential(nn.ReflectionPad2d(1), *make_layers(LAYERS)),
            "unknown layer before",
        ),
        (build_head(in_features=48), None, "not a square map"),
    ],
)
def test_unsupported_architectures_are_rejected(head, features, message):
    with pytest.raises(UserError, match=message):
        save_and_load(build_reference_model(head, features).state_dict())


@pytest.mark.parametrize("head", [Linear(8, 10), build_head(10, in_features=8)])
def test_models_for_32_pixels_load_from_common_checkpoint_structures(head):
    reference = build_reference_model(head, make_layers(LAYERS, batch_norm=True))
    state = reference.state_dict()
    parallel_state = {key.replace("features.", "features.module."): state[key] for key in state}
    lightning_state = {f"model.backbone.{key}": state[key] for key in state}
    for checkpoint in (
        state,
        {"net": {f"module.{key}": state[key] for key in state}, "acc": 92.0},
        {"state_dict": parallel_state, "optimizer": {"state": {0: {"m": torch.ones(6, 3, 3, 3)}}}},
        {"state_dict": lightning_state | {"criterion.weight": torch.ones(10)}},
        {"student": {"weights": state}},
    ):
        assert_same_outputs(save_and_load(checkpoint), reference, size=32)
    loaded = save_and_load(state, "cifar10")
    assert (loaded.class_names[0], loaded.preprocessing.resize) == ("airplane", 32)
    with pytest.raises(UserError, match="several models: student, teacher"):
        save_and_load({"student": state, "teacher": state})


def test_a_globally_pooled_head_requires_an_input_size():
    reference = build_reference_model(Linear(8, 3), avgpool=nn.AdaptiveAvgPool2d(1))
    with pytest.raises(UserError, match="name:torchvision,size:32"):
        save_and_load(reference.state_dict())
    assert_same_outputs(
        save_and_load(reference.state_dict(), {"name": "torchvision", "size": 96}), reference, 96
    )
    with pytest.raises(UserError, match="input size 64, not 224"):
        save_and_load(
            build_reference_model(build_head()).state_dict(), {"name": "torchvision", "size": 224}
        )


def test_a_single_sigmoid_output_becomes_two_classes():
    reference, images = build_reference_model(build_head(1)), torch.rand(2, 3, 64, 64)
    loaded = save_and_load(
        reference.state_dict(), {"mean": [0] * 3, "std": [1] * 3, "classes": ["cat", "dog"]}
    )
    torch.testing.assert_close(loaded(images).softmax(1)[:, 1:], reference(images).sigmoid())
    assert loaded.class_names == ["cat", "dog"]


def test_a_checkpoint_with_a_namespace_and_numpy_values_loads():
    reference = build_reference_model(build_head())
    extras = {"args": argparse.Namespace(lr=0.1, out=Path("a")), "best": np.float64(0.9)}
    checkpoint = {"state_dict": reference.state_dict(), "curve": np.arange(3), **extras}
    assert_same_outputs(save_and_load(checkpoint), reference)


@pytest.mark.parametrize("module_name", ["pathlib", "pathlib._local"])  # Python 3.13: _local
def test_a_path_pickled_by_any_python_version_loads(module_name, monkeypatch):
    path_class = type("PosixPath", (), {"__module__": module_name})
    module = types.SimpleNamespace(PosixPath=path_class)
    model = build_reference_model(build_head())
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module_name, module)
        torch.save({"state_dict": model.state_dict(), "output": path_class()}, "model.pth")
    assert f"{module_name}\nPosixPath".encode() in Path("model.pth").read_bytes()
    assert_same_outputs(vgg_lab.load_model("model.pth", "torchvision"), model)


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("criterion", nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0))),
        ("objective", nn.BCEWithLogitsLoss(pos_weight=torch.ones(3))),
        ("train_loss", nn.CrossEntropyLoss(weight=torch.ones(3))),
        ("xent", nn.CrossEntropyLoss(weight=torch.ones(3))),
        ("task", build_sequential(loss_fn=nn.NLLLoss(weight=torch.ones(3)))),
    ],
)
def test_loss_buffers_are_not_layers(name, loss):
    model = build_reference_model(build_head())
    for children in ({"model": model, name: loss}, {name: loss, "model": model}):
        lightning_module = nn.ModuleDict(children)
        lightning_module.register_buffer("class_weights", torch.ones(3))
        assert_same_outputs(save_and_load({"state_dict": lightning_module.state_dict()}), model)


@pytest.mark.parametrize(
    ("name", "pool", "size"),
    [
        ("avgpool", nn.AdaptiveAvgPool2d(7), 512),
        ("avgpool", nn.AdaptiveAvgPool2d(7), 160),
        ("avgpool", nn.AdaptiveAvgPool2d(2), 160),
        ("adaptive_max", nn.AdaptiveMaxPool2d(2), 160),
        ("global_max_pool", nn.AdaptiveMaxPool2d(1), 96),
    ],
)
def test_an_adaptive_pool_accepts_any_input_size(name, pool, size):
    model = build_reference_model(build_head(in_features=8 * pool.output_size**2), **{name: pool})
    preprocessing = {"name": "torchvision", "size": size}
    loaded = save_and_load(model.state_dict(), preprocessing)
    assert_same_outputs(loaded, model, size)
    assert_same_outputs(vgg_lab.load_model(save_model(loaded, "saved.ckpt")), model, size)
    if pool.output_size == 7:  # torchvision's layout, which also loads without `_metadata`
        assert_same_outputs(save_and_load(dict(model.state_dict()), preprocessing), model, size)
        assert_same_outputs(save_and_load(to_torchvision(loaded), None), model, size)


@pytest.mark.parametrize(
    "key", ["stage0.rbr_dense.conv", "module.stage0.rbr_reparam", "stem.conv_kxk.conv"]
)
def test_a_repvgg_state_dict_is_rejected_by_name(key):
    with pytest.raises(UserError, match="RepVGG"):
        save_and_load({f"{key}.weight": torch.ones(8, 3, 3, 3), "linear.weight": torch.ones(2, 8)})


def test_caffe_layer_names_load():
    reference, state = build_reference_model(build_head()), {}
    names = "conv1_1 conv2_1 conv3_1 conv3_2 conv4_1 conv4_2 conv5_1 conv5_2 fc6 fc7 fc8".split()
    weight_layers = [module for module in reference.modules() if hasattr(module, "weight")]
    for name, module in reversed(list(zip(names, weight_layers, strict=True))):
        state |= {f"{name}.{key}": tensor for key, tensor in module.state_dict().items()}
    state["fc6.weight"] = state["fc6.weight"].view(16, 8, 2, 2)
    images = torch.rand(2, 3, 64, 64)
    bgr = images.flip(1) * 255 - torch.tensor([103.939, 116.779, 123.68])[:, None, None]
    torch.testing.assert_close(
        save_and_load(state, "caffe")(images), reference(bgr), atol=1e-2, rtol=1e-4
    )


def test_class_names_are_read_from_the_checkpoint():
    names = sorted(map(str, range(11)))  # ImageFolder's class order: 0, 1, 10, 2, ...
    reference = build_reference_model(build_head(11))
    reference.classifier[6].bias.data[3] = 1000
    state = {"state_dict": reference.state_dict()}
    assert save_and_load(state | {"classes": names}).class_names == names
    assert save_and_load(state | {"idx_to_class": dict(enumerate(names))}).class_names == names
    for invalid in ({"a": 0, "b": 1}, dict.fromkeys(names, 0)):
        with pytest.raises(UserError, match=r"11 outputs|must map each output index"):
            save_and_load(state | {"class_to_idx": invalid})
    save_and_load(state | {"class_to_idx": {name: names.index(name) for name in reversed(names)}})
    write_image_dataset("images", 1, {name: (20 * int(name),) * 3 for name in names})
    arguments = "weights=model.pth preprocessing={name:torchvision} data=folder data.root=images"
    run_job("evaluate", "out", *arguments.split())
    recalls = {row["class"]: float(row["recall"]) for row in read_csv_rows("out/per_class.csv")}
    assert recalls == {name: name == "2" for name in names}


def test_a_headless_backbone_supports_features_and_fine_tuning_but_not_prediction(image_directory):
    reference, images = build_reference_model(build_head()), torch.rand(1, 3, 64, 64)
    loaded = save_and_load(reference.features.state_dict(), "0-1")
    torch.testing.assert_close(loaded.run(images, stop="pool5"), reference.features(images))
    assert vgg_lab.PerceptualLoss("relu3_2", weights=loaded)(images, images / 2) > 0
    with pytest.raises(UserError, match="backbone without a head"):
        loaded(images)
    arguments = ["weights=model.pth", "preprocessing=0-1"]
    assert "backbone without a head" in run_failing_command(
        "predict", *arguments, f"images={image_directory}"
    )
    arguments += ["experiment=finetune", f"data.root={image_directory}", "data.image_size=32"]
    run_job("train", "tuned", *arguments, *TINY[-3:])
    tuned = vgg_lab.load_model("tuned")
    assert torch.equal(tuned.layers["conv5_2"].weight, loaded.layers["conv5_2"].weight)
    assert tuned(images).shape == (1, 3)


def test_invalid_or_redundant_preprocessing_is_rejected(digits_run):
    state = build_reference_model(build_head()).state_dict()
    for invalid in ("cafe", {"mean": [0.5] * 3}, {"name": "caffe", "sise": 3}):
        with pytest.raises(UserError, match="preprocessing"):
            save_and_load(state, invalid)
    with pytest.raises(UserError, match="Leave out preprocessing="):
        vgg_lab.load_model(digits_run, "caffe")
