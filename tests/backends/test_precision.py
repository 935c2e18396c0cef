import functools

import pytest
import torch
from lightning import Trainer
from lightning.pytorch.plugins import MixedPrecision
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

import vgg_lab
from tests.support import build_small_model
from vgg_lab.training.schedules import Schedule


@pytest.mark.parametrize("fused", [True, False])
def test_fp16_clipping_uses_unscaled_gradients(fused):
    model = build_small_model(batch_norm=False)
    optimizer = functools.partial(torch.optim.SGD, lr=1, fused=fused)
    module = vgg_lab.Classifier(model, optimizer, Schedule())

    def read_weights():
        return parameters_to_vector(
            parameter.contiguous() for parameter in model.parameters()
        ).detach()

    initial_weights = read_weights()
    Trainer(
        accelerator="cpu",
        plugins=[MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))],
        gradient_clip_val=0.01,
        max_steps=1,
        barebones=True,
    ).fit(module, DataLoader(TensorDataset(torch.rand(3, 3, 16, 16), torch.arange(3)), 3))
    assert (read_weights() - initial_weights).norm().item() == pytest.approx(0.01, rel=0.01)
