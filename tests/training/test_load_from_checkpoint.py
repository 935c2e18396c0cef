import torch

import vgg_lab
from tests.support import TINY, run_job


def test_load_from_checkpoint_rebuilds_the_model(skip_figures):
    run_job("train", "run", *TINY)
    images = torch.rand(4, 3, 8, 8)
    for file in ("run/checkpoints/best.ckpt", "run/checkpoints/last.ckpt"):
        module = vgg_lab.Classifier.load_from_checkpoint(file).eval()
        assert torch.equal(module(images), vgg_lab.load_model(file)(images))
        assert module.net.class_names == list("0123456789")
