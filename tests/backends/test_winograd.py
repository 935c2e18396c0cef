import copy
from unittest import mock

import pytest
import torch
from hypothesis import given, strategies
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

import vgg_lab
from tests.support import build_small_model
from vgg_lab.backends.cpu import winograd, winograd_tiles

requires_avx = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs AVX2"
)
spatial_sizes, counts = strategies.integers(2, 15), strategies.integers(1, 9)


@given(
    spatial_sizes, spatial_sizes, counts, counts, counts, strategies.sampled_from([1, 3, 7, 512])
)
def test_outputs_and_gradients_match_conv2d(
    height, width, batch_size, in_channels, out_channels, tiles_per_chunk
):
    torch.manual_seed(0)
    shapes = (
        (batch_size, in_channels, height, width),
        (out_channels, in_channels, 3, 3),
        (out_channels,),
    )
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    with mock.patch.object(winograd_tiles, "TILES_PER_CHUNK", tiles_per_chunk):
        optimized = winograd.winograd_conv2d(*tensors)
        reference = functional.conv2d(*tensors, padding=1)
        output_gradient = torch.randn_like(reference)
        results = [
            [output, *torch.autograd.grad(output, tensors, output_gradient)]
            for output in (optimized, reference)
        ]
    torch.testing.assert_close(*results, atol=4e-4, rtol=1e-4)


@pytest.mark.parametrize("tile_size", [2, 3, 4])
@pytest.mark.parametrize("operand", ["filters", "inputs", "outputs"])
def test_the_coefficients_are_exact_in_bf16(tile_size, operand):
    matrix = winograd_tiles.Transform(tile_size, operand).build_matrix()
    assert torch.equal(matrix.bfloat16().float(), matrix)


@pytest.mark.skipif(not winograd._has_vector_bf16(), reason="needs AVX-512's bf16, without AMX")
@pytest.mark.parametrize(("batch_size", "size"), [(128, 2), (16, 6), (8, 7), (3, 64)])
def test_bf16_error_is_bounded_in_training_and_matches_torch_in_evaluation(batch_size, size):
    torch.manual_seed(0)
    reference = nn.Conv2d(160, 192, 3, padding=1)
    feature_maps = torch.randn(batch_size, 160, size, size).relu()
    winograd.optimize_convolutions(optimized := copy.deepcopy(reference))
    output_gradient, results = torch.randn(batch_size, 192, size, size), []
    for layer in (optimized, reference):
        with torch.autocast("cpu", enabled=layer is optimized):
            output = layer(feature_maps.requires_grad_())
        assert isinstance(output.grad_fn, winograd._WinogradFunction._backward_cls) == (
            layer is optimized
        )
        inputs = feature_maps, *layer.parameters()
        results.append([output, *torch.autograd.grad(output.float(), inputs, output_gradient)])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 0.03 * expected.norm()
        assert abs((actual * expected).sum() / expected.square().sum() - 1) < 2e-3  # no bias
    with torch.autocast("cpu"):
        expected = functional.conv2d(feature_maps, optimized.weight, optimized.bias, padding=1)
        assert torch.equal(optimized.eval()(feature_maps), expected)


def test_second_derivatives_match_conv2d():
    torch.manual_seed(0)
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((2, 3, 5, 6), (4, 3, 3, 3), 4)]
    results = []
    for output in (winograd.winograd_conv2d(*tensors), functional.conv2d(*tensors, padding=1)):
        gradients = torch.autograd.grad(output.square().mean(), tensors, create_graph=True)
        results.append(
            torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), tensors)
        )
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


@requires_avx
def test_optimized_model_matches_the_reference(monkeypatch):
    calls = []
    original_conv2d = winograd.winograd_conv2d
    monkeypatch.setattr(
        winograd, "winograd_conv2d", lambda *args: calls.append(1) or original_conv2d(*args)
    )
    reference = build_small_model([64, 64, "M", 64, "64k1"])
    optimized, images = copy.deepcopy(reference), torch.rand(8, 3, 16, 16)
    winograd.optimize_convolutions(optimized)
    torch.testing.assert_close(optimized(images), reference(images), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(optimized.state_dict(), reference.state_dict(), atol=0, rtol=0)
    with torch.autocast("cpu", torch.bfloat16):
        optimized(images[:1])
    assert len(calls) == 2


@pytest.mark.parametrize(
    "geometry",
    [
        {"dilation": (2, 2), "padding": (2, 2)},
        {"groups": 2},
        {"groups": 96},
        {"padding": (0, 0)},
        {"padding": (1, 2)},
        {"padding": "same"},
        {"padding_mode": "reflect"},
        {"stride": (1, 2)},
    ],
    ids=str,
)
def test_optimization_preserves_convolution_geometry(geometry):
    torch.manual_seed(0)
    reference = nn.Conv2d(96, 96, 3, **{"padding": 1} | geometry)
    optimized, feature_maps = copy.deepcopy(reference), torch.rand(2, 96, 12, 12)
    winograd.optimize_convolutions(optimized)
    mutated = nn.Conv2d(96, 96, 3, padding=1)
    winograd.optimize_convolutions(mutated)
    vars(mutated).update(vars(reference))
    for layer in (optimized, mutated):
        for inputs in (feature_maps, feature_maps[0]):
            torch.testing.assert_close(layer(inputs), reference(inputs), atol=1e-4, rtol=1e-4)


def compute_derivatives(function, inputs):
    """Differentiate the scalar `function` with each of torch's autograd APIs."""
    ones, leaf = torch.ones_like(inputs), inputs.clone().requires_grad_()
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(inputs, ones))).tangent
    return (
        torch.func.grad(function)(inputs),
        torch.func.vmap(function)(torch.stack([inputs, 1 - inputs])),
        torch.func.jvp(function, (inputs,), (ones,)),
        tangent,
        torch.autograd.grad(function(leaf), leaf, torch.tensor([1.0, 2]), is_grads_batched=True),
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # torch.func.jvp calls it internally
def test_torch_func_and_fx_support_an_optimized_model():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Conv2d(48, 48, 3, padding=1), nn.Tanh())
    optimized, feature_maps = copy.deepcopy(reference), torch.rand(1, 48, 16, 16)
    winograd.optimize_convolutions(optimized)
    results = [
        compute_derivatives(lambda x, model=model: model(x).square().mean(), feature_maps)
        for model in (optimized, reference)
    ]
    torch.testing.assert_close(*results, atol=1e-7, rtol=1e-3)
    torch.testing.assert_close(
        torch.fx.symbolic_trace(optimized)(feature_maps), reference(feature_maps)
    )


def test_torch_func_works_on_the_perceptual_loss():
    loss = vgg_lab.PerceptualLoss(
        "conv1_2", ["conv1_2"], build_small_model([48, 48, "M"], activation="gelu")
    )
    images, target = torch.rand(2, 1, 3, 16, 16)
    gradient, values, (value, jvp), tangent, _ = compute_derivatives(
        lambda x: loss(x, target), images
    )
    (expected,) = torch.autograd.grad(loss(images.requires_grad_(), target), images)
    torch.testing.assert_close(
        [gradient, values[0], jvp, tangent],
        [expected, value, expected.sum(), expected.sum()],
        check_dtype=False,
        atol=1e-5,
        rtol=1e-3,
    )
    assert torch.func.jvp(lambda x: loss(images, x), (target,), (target,))[1] == 0


class CallsView(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(48, 48, 3, padding=1)

    def forward(self, feature_maps):
        return self.conv(feature_maps).view(len(feature_maps), -1) + feature_maps.view(
            len(feature_maps), -1
        )


def test_custom_module_can_call_view_on_optimized_outputs():
    reference, images = nn.Sequential(nn.Conv2d(3, 48, 3), CallsView()), torch.rand(2, 3, 18, 18)
    winograd.optimize_convolutions(optimized := copy.deepcopy(reference))
    torch.testing.assert_close(optimized(images), reference(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("size", "stride"), [(1, 2), (2, 3)])
def test_input_smaller_than_the_stride_has_correct_gradients_in_bf16(size, stride):
    torch.manual_seed(0)
    reference = nn.Conv2d(64, 128, 3, stride, 1)
    feature_maps = torch.randn(64, 64, size, size)
    winograd.optimize_convolutions(optimized := copy.deepcopy(reference))
    reference(feature_maps).square().sum().backward()
    with torch.autocast("cpu", torch.bfloat16):
        optimized(feature_maps).square().sum().backward()
    torch.testing.assert_close(optimized.weight.grad, reference.weight.grad, atol=1e-3, rtol=1e-4)
