import pytest
import torch
from torch.nn import functional

from tests.support import build_small_model
from vgg_lab.applications.grad_cam import compute_grad_cam
from vgg_lab.deploy.quantization import equalize_channels
from vgg_lab.evaluation import dense
from vgg_lab.utils.errors import UserError


def build_multiscale_model(size=16):
    return build_small_model(
        [8, "M", 12, "M", 16, 16, "M"], size=size, hidden=[], pool="multiscale"
    )


def test_the_head_reads_the_input_and_the_output_of_the_last_stage():
    model, images = build_multiscale_model(), torch.rand(2, 3, 32, 48)
    features = model.taps(images, ["pool3", "pool2", "global_pool"])
    means = torch.cat([features["pool3"].mean((2, 3)), features["pool2"].mean((2, 3))], dim=1)
    expected = functional.layer_norm(means / (means + 1e-3).sqrt(), (28,))
    torch.testing.assert_close(features["global_pool"], expected)
    torch.testing.assert_close(model.run(features["pool2"], after="pool2"), model(images))
    with pytest.raises(UserError, match="also reads pool2"):
        model.run(features["pool3"], after="pool3")
    cache_layers = map(model.find_cache_layer, ["pool1", "pool2", "relu3_1", "pool3", "concat"])
    assert list(cache_layers) == ["pool1", "pool2", "pool2", "pool2", "concat"]
    assert "concat" not in build_small_model([8, 8, "M"], pool="multiscale").plan


def test_tiling_grad_cam_and_equalization_handle_both_scales(monkeypatch):
    model, wide_image = build_multiscale_model(32), torch.rand(1, 3, 32, 403)
    monkeypatch.setattr(dense, "MAX_BATCH_PIXELS", 32 * 64)
    torch.testing.assert_close(
        dense.compute_score_map(model, wide_image)[:, :, 0, 0], model(wide_image)
    )
    assert compute_grad_cam(model, wide_image, 0).shape == (4, 50)
    pixels = torch.randint(256, (4, 32, 32, 3), dtype=torch.uint8)
    torch.testing.assert_close(
        equalize_channels(model, pixels)(wide_image), model(wide_image), atol=1e-4, rtol=1e-4
    )
