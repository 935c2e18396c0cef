from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import mse_loss
from torchvision.transforms.functional import normalize, to_tensor

import vgg_lab
from tests.support import (
    build_small_model,
    generate_image,
    run_failing_command,
    run_job,
    save_model,
)
from vgg_lab.applications.deep_dream import DeepDream
from vgg_lab.applications.grad_cam import compute_grad_cam
from vgg_lab.applications.lbfgs import run_lbfgs
from vgg_lab.applications.style_transfer import build_style_loss, prepare_target
from vgg_lab.checkpoints.converters.foreign import to_torchvision
from vgg_lab.models.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from vgg_lab.utils.hardware import choose_hardware


def test_perceptual_loss_and_gradient_match_a_reference():
    layers = [8, 8, "M", 64, 64, "M", 64]
    model = build_small_model(layers, batch_norm=False)
    features = torchvision.models.vgg.make_layers(layers)
    features.load_state_dict(
        {
            key.removeprefix("features."): output
            for key, output in to_torchvision(model).items()
            if "features" in key
        }
    )
    images, target = torch.rand(2, 3, 28, 36, requires_grad=True), torch.rand(2, 3, 28, 36)

    def extract_features(x, depth):
        return features[:depth](normalize(x, IMAGENET_MEAN, IMAGENET_STD))

    def compute_gram(x):
        return x.flatten(2) @ x.flatten(2).mT / x[0].numel()

    expected = mse_loss(extract_features(images, 8), extract_features(target, 8)) + 1e4 * mse_loss(
        compute_gram(extract_features(images, 4)), compute_gram(extract_features(target, 4))
    )
    loss = vgg_lab.PerceptualLoss("conv2_2", {"relu1_2": 1e4}, model)
    for value in (loss(images, target), loss(images, loss.target(target))):
        torch.testing.assert_close(value, expected, rtol=1e-4, atol=0)
        gradients = [
            torch.autograd.grad(output, images, retain_graph=True)[0]
            for output in (value, expected)
        ]
        assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()


def test_parent_module_does_not_save_or_modify_the_perceptual_loss():
    model, images, target = build_small_model(), torch.rand(2, 3, 16, 16), torch.rand(2, 3, 16, 16)
    model.layers["conv2_1"].register_forward_hook(lambda *_: pytest.fail("computed too deep"))
    parent = torch.nn.ModuleDict({"loss": vgg_lab.PerceptualLoss("relu1_1", "relu1_1", model)})
    initial_loss = parent["loss"](images, target)
    parent.train().requires_grad_(True).half()
    assert not parent.state_dict() and not list(parent.parameters())
    assert (
        torch.equal(parent["loss"](images, target), initial_loss) and not initial_loss.requires_grad
    )


def test_loss_supports_input_ranges_grayscale_tiny_images_and_autocast():
    model, (images, target) = build_small_model(), torch.rand(2, 2, 1, 16, 16)
    loss = vgg_lab.PerceptualLoss("pool2", "relu1_1", model)
    expected = loss(images.expand(-1, 3, -1, -1), target.expand(-1, 3, -1, -1))
    signed = vgg_lab.PerceptualLoss("pool2", "relu1_1", model, input_range=(-1, 1))
    torch.testing.assert_close(signed(images * 2 - 1, target * 2 - 1), expected)
    assert loss(images[..., :1, :3], target[..., :1, :3]) > 0
    with torch.autocast("cpu", torch.bfloat16):
        mixed = loss(images.bfloat16(), target)
    assert mixed.dtype == torch.float32 and mixed.item() == pytest.approx(expected.item(), rel=0.05)


def test_grad_cam_highlights_the_class_region():
    model = vgg_lab.build_model(["2k1"], 2, 16, hidden=[], pool="avg", batch_norm=False).eval()
    model.layers["conv1_1"].weight.data = torch.tensor([[1.0, 0, 0], [0, 0, 1]])[:, :, None, None]
    model.layers["fc8"].weight.data = torch.eye(2)
    image = torch.zeros(1, 3, 16, 24)
    image[0, 0, 2:6, 3:9] = image[0, 2, 9:12, 15:20] = 1
    for label, channel in ((0, 0), (1, 2)):
        torch.testing.assert_close(compute_grad_cam(model, image, label), image[0, channel])


def test_dream_increases_the_selected_channel_activation():
    model = build_small_model()
    dreamer = DeepDream(model, "relu2_1", 3, choose_hardware("cpu", precision="32-true"))
    noise = dreamer.generate_noise(32)
    before, after = (
        model.run(to_tensor(image)[None], stop="bn2_1")[0, 3].mean()
        for image in (noise, dreamer.optimize_image(noise, 32, 10, 2))
    )
    assert after > before + 0.5


def test_image_commands_keep_the_aspect_ratio_and_log_to_tensorboard():
    model = build_small_model()
    content = generate_image(0, (90, 60), (200, 90, 60))
    style = generate_image(1, (9, 9)).resize((50, 70), 0)
    weights = f"weights={save_model(model, 'model.ckpt')}"
    content.save("été.png")
    style.save("style.png")
    overrides = [
        weights,
        "content=été.png",
        "style=style.png",
        "size=258",
        "steps=8",
        "trainer.precision=32",
    ]
    result = run_job("stylize", "s", *overrides)
    run_job("stylize", "k", *overrides, "keep_colors=true")
    run_job("dream", "d", weights, "images=été.png", "size=258", "steps=1")
    run_job("explain", "e", weights, "images=été.png", "label=2", "layer=conv2_1")
    for directory in "skd":
        assert Image.open(next(Path(directory).glob("*.png"))).size == (258, 172)
    assert [len(EventAccumulator(directory).Reload().Tags()["images"]) for directory in "sde"] == [
        1,
        1,
        2,
    ]

    loss = build_style_loss(model)
    initial_image = to_tensor(content.resize((258, 172), Image.Resampling.LANCZOS))[None]
    target = prepare_target(loss, initial_image, style, 1)
    assert loss(to_tensor(Image.open("s/été_stylized.png"))[None], target) == pytest.approx(
        result["loss"], rel=0.05
    )
    assert result["loss"] < 0.5 * loss(initial_image, target)
    chroma = [
        np.mean(image.convert("YCbCr"), (0, 1))[1:]
        for image in (content, Image.open("k/été_stylized.png"))
    ]
    np.testing.assert_allclose(*chroma, atol=4)
    assert "not a class" in run_failing_command("explain", weights, "images=été.png", "label=cat")


def test_diverging_lbfgs_restarts_from_its_best_iterate():
    def compute_loss(image):  # Low initial curvature makes L-BFGS overshoot into the clamped range.
        return ((image - 0.5).square() + 1e-4).sqrt().mean()

    iterations = run_lbfgs(
        compute_loss, torch.full((1, 3, 8, 8), 0.4), choose_hardware("cpu", 1, "32-true")
    )
    values = [next(iterations)[1] for _ in range(60)]
    assert values == sorted(values, reverse=True) and values[-1] < 0.8 * values[0]
