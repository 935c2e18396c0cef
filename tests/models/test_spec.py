import pytest
import torch
from hypothesis import assume, given, strategies
from torch.nn import functional

import vgg_lab
from tests.support import build_small_model
from vgg_lab.models.cost import sum_costs
from vgg_lab.models.factory import get_model_config, list_model_names
from vgg_lab.models.folding import fold_batch_norm
from vgg_lab.models.plan import plan_layers
from vgg_lab.models.spec import Architecture
from vgg_lab.utils.errors import UserError


def plan_named_model(name, size=224, class_count=1000):
    config = get_model_config(name)
    del config["init"]
    return plan_layers(Architecture(**config), size, class_count)


@pytest.mark.parametrize(
    ("name", "parameter_count"),
    [
        ("vgg11", 132_863_336),
        ("vgg11_lrn", 132_863_336),
        ("vgg13", 133_047_848),
        ("vgg16_1x1", 133_638_952),
        ("vgg16", 138_357_544),
        ("vgg19", 143_667_240),
        ("vgg16_bn", 138_365_992),
    ],
)
def test_parameter_counts_match_the_paper(name, parameter_count):
    assert sum_costs(plan_named_model(name))["parameters"] == parameter_count


def test_other_published_costs():
    assert sum_costs(plan_named_model("simple_cnn", 32, 10))["parameters"] == 113_738
    assert round(sum_costs(plan_named_model("vgg19"))["multiply_adds"] / 1e9, 2) == 19.63


tokens = strategies.sampled_from([3, 8, "M", "LRN", "4k1", "5k5", "6k3s2"])


@given(
    strategies.lists(tokens, min_size=1, max_size=7),
    strategies.integers(4, 40),
    strategies.booleans(),
    strategies.sampled_from(["flatten", "avg", "max"]),
    strategies.sampled_from([[], ["W"], ["Ws1"]]),
)
def test_the_plan_matches_the_models_shapes_and_parameter_count(
    layers, size, batch_norm, pool, whiten
):
    try:
        model = vgg_lab.build_model(
            whiten + layers, 5, size, hidden=[7], batch_norm=batch_norm, pool=pool
        )
    except UserError as error:
        assert "position" in str(error)
        assume(False)
    outputs = model.eval().taps(torch.rand(2, 3, size, size), list(model.plan))
    assert {name: tuple(value.shape[1:]) for name, value in outputs.items()} == {
        name: layer.shape for name, layer in model.plan.items()
    }
    assert sum_costs(model.plan.values())["parameters"] == sum(
        parameter.numel() for parameter in model.parameters()
    )


def test_the_receptive_field_matches_the_nonzero_input_gradient():
    model = build_small_model([4, "M", 4, "4k5s2", 4], size=64, batch_norm=False, activation="silu")
    model.layers["pool1"] = torch.nn.AvgPool2d(2)
    image, layer = torch.rand(1, 3, 64, 64, requires_grad=True), model.plan["conv2_3"]
    model.run(image, stop=layer.name)[0, 0, 8, 8].backward()
    start = 8 * layer.total_stride + layer.field_start
    assert image.grad.abs().sum((0, 1, 2)).nonzero().flatten().tolist() == list(
        range(start, start + layer.receptive_field)
    )


@pytest.mark.parametrize("token", ["m", 0, -3, 1.5, None, True, "64k2", "W", [1]])
def test_an_invalid_token_is_rejected_with_its_position(token):
    with pytest.raises(UserError, match="position 2"):
        plan_layers(Architecture([8, token]), 32, 10)


def test_lrn_matches_the_alexnet_formula():
    feature_maps = torch.rand(1, 9, 2, 2) * 100
    squares = functional.pad(feature_maps**2, (0, 0, 0, 0, 2, 2)).unfold(1, 5, 1).sum(-1)
    lrn = build_small_model([9, "LRN"]).layers["lrn1"]
    torch.testing.assert_close(lrn(feature_maps), feature_maps / (2 + 1e-4 * squares) ** 0.75)


def test_extracted_convolution_outputs_keep_their_negative_values():
    features = build_small_model(batch_norm=False).taps(
        torch.rand(2, 3, 16, 16), ["conv2_1", "relu2_1", "fc6", "fc8"]
    )
    assert features["conv2_1"].min() < 0 and features["fc6"].min() < 0
    torch.testing.assert_close(features["conv2_1"].relu(), features["relu2_1"])


def test_folding_batch_norm_changes_neither_outputs_nor_the_original():
    model, images = build_small_model(), torch.rand(2, 3, 16, 16)
    expected, folded = model(images), fold_batch_norm(model)
    assert not any(name.startswith("bn") for name in folded.layers)
    torch.testing.assert_close(folded(images), expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(model(images), expected)


@pytest.mark.parametrize("name", list_model_names())
def test_every_model_accepts_the_same_inputs(name):
    model = vgg_lab.build_model(name, num_classes=7, image_size=32, width=0.125).eval()
    assert model(torch.rand(2, 3, 32, 32)).shape == model(torch.rand(2, 1, 64, 40)).shape == (2, 7)
    assert not any("Adaptive" in type(module).__name__ for module in model.modules())
