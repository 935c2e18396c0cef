"""Export and features for models with custom blocks and for timm models."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import vgg_lab
from tests.support import build_small_model, read_csv_rows, run_failing_command, run_job, save_model
from vgg_lab.data.transforms.resize import to_float_batch
from vgg_lab.deploy.formats import WRITERS, open_export
from vgg_lab.deploy.quantization import equalize_channels, write_int8
from vgg_lab.deploy.verification import compare_models
from vgg_lab.models.preprocessing import Preprocessing
from vgg_lab.models.wrapper import build_module_wrapper
from vgg_lab.utils.errors import UserError

PIXELS = torch.randint(256, (12, 16, 16, 3), generator=torch.Generator().manual_seed(0)).byte()


class ShuffleBlock(nn.Module):
    """A block with tensors that are not float32, not contiguous, and tied."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("order", torch.randperm(width))
        self.register_buffer("mask", torch.arange(width) > 0)
        self.mix = nn.Parameter(torch.randn(width, width).T / 3)
        self.first, self.second = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 1)
        self.second.weight = self.first.weight

    def forward(self, features):
        features = self.second(
            self.first(features[:, self.order] * self.mask[:, None, None]).tanh()
        )
        return torch.einsum("nchw,cd->ndhw", features, self.mix)


class BranchingBlock(nn.Module):
    def forward(self, features):
        return features if features.sum() > 0 else -features


def build_block_model(name="ShuffleBlock", **arguments):
    block = {"_target_": f"{__name__}.{name}", **arguments}
    return build_small_model([8, "X", "M", 16], blocks={"X": block})


def build_timm_model():
    torch.manual_seed(0)
    description = {"_target_": "timm.create_model", "name": "test_resnet"}
    model = build_module_wrapper(description, Preprocessing(16, 16), ["blue", "green", "red"])
    model(to_float_batch(PIXELS))  # updates the batch norm statistics
    return model.eval()


MODEL_BUILDERS = {"block": lambda: build_block_model(width="CHANNELS"), "timm": build_timm_model}


@pytest.mark.parametrize("name", MODEL_BUILDERS)
def test_exports_reproduce_the_logits_and_reload(name):
    model, images = MODEL_BUILDERS[name](), to_float_batch(PIXELS)
    WRITERS["pt2"](model, Path("model.pt2"))
    torch.testing.assert_close(vgg_lab.load_model("model.pt2")(images), model(images))
    torch.testing.assert_close(equalize_channels(model, PIXELS)(images), model(images))
    write_int8(model, Path("int8.onnx"), PIXELS)
    metrics = compare_models(model, open_export(Path("int8.onnx")), PIXELS)
    assert 0 < metrics["max_difference"] < 0.2 * metrics["max_output"]
    with pytest.raises(UserError, match=r"named layers|format=onnx"):
        WRITERS["torchvision"](model, Path("model.pth"))


def test_data_dependent_control_flow_is_rejected():
    with pytest.raises(UserError, match="branch on a tensor's values"):
        WRITERS["onnx"](build_block_model("BranchingBlock"), Path("model.onnx"))


def test_export_predict_and_features_accept_a_timm_model(image_directory):
    model = build_timm_model()
    arguments = [f"images={image_directory}", "trainer.precision=32-true"]
    weights = f"weights={save_model(model, 'model.ckpt')}"
    assert run_job("export", "exported", weights)["comparison"]["max_difference"] < 1e-4
    run_job("predict", "predicted", "weights=exported/model.onnx", *arguments)
    run_job("features", "features", weights, *arguments)
    logits = model.module.get_classifier()(torch.from_numpy(np.load("features/features.npy")))
    probabilities = [
        float(row["probability"]) for row in read_csv_rows("predicted/predictions.csv")
    ]
    assert probabilities == pytest.approx(logits.softmax(1).amax(1).tolist(), abs=1e-4)
    for override in ("layers=fc6", "descriptor=average"):
        assert "needs VGG's named layers" in run_failing_command(
            "features", weights, *arguments, override
        )
