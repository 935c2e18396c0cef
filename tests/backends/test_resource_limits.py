"""Exhaustion of file descriptors, memory and floating-point range."""

import multiprocessing
import resource
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import vgg_lab
from tests.support import (
    build_small_model,
    generate_image,
    read_csv_rows,
    run_failing_command,
    save_model,
)
from vgg_lab.applications.deep_dream import DeepDream
from vgg_lab.applications.lbfgs import compute_value_and_grad
from vgg_lab.data.images import ArrayImages
from vgg_lab.data.samplers import SequentialBatchSampler
from vgg_lab.data.transforms.resize import to_uint8
from vgg_lab.evaluation.predictor import Predictor, iterate_prepared_batches
from vgg_lab.evaluation.streaming import ImageStream
from vgg_lab.utils.hardware import choose_hardware

CPU = torch.device("cpu")
FP32, FP16 = (choose_hardware("cpu", 1, precision) for precision in ("32", "16"))


def make_indexed_images(count):
    pixels = np.arange(count, dtype=np.uint8)[:, None, None, None] + np.zeros((4, 4, 3), np.uint8)
    return ArrayImages(pixels, np.arange(count), "images")


def test_worker_results_hold_no_file_descriptors(image_directory):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 100, limits[1]))
    try:
        sampler = SequentialBatchSampler(250, 125)
        batches = list(
            iterate_prepared_batches(make_indexed_images(250), to_uint8, sampler, CPU, workers=2)
        )
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [int(image.views.max()) for _, batch in batches for image in batch] == list(range(250))
    data = vgg_lab.ImageDataModule(
        "folder", image_directory, image_size=8, batch_size=8, num_workers=1
    )
    assert not any(
        loaded.labels.is_shared() or loaded.indices.is_shared()
        for loaded in data.train_dataloader()
    )


@pytest.mark.parametrize(("image_count", "worker_count"), [(1, 0), (3, 2)])
def test_worker_count_is_limited_by_the_batch_count(image_count, worker_count):
    existing_children = set(multiprocessing.active_children())
    sampler = SequentialBatchSampler(image_count, 2)
    next(
        batches := iterate_prepared_batches(
            make_indexed_images(image_count), to_uint8, sampler, CPU, workers=16
        )
    )
    assert len(set(multiprocessing.active_children()) - existing_children) == worker_count
    batches.close()


def test_out_of_memory_batch_is_split_until_the_failing_image_is_isolated():
    def compute(views):
        values = [int(view.max()) for view in views]
        if 5 in values or len(values) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return values

    stream = ImageStream(make_indexed_images(9), to_uint8, 8, CPU)
    results = [
        (image.index, value)
        for batch_result in stream.iterate_results(compute)
        for image, value in zip(*batch_result, strict=True)
    ]
    assert results == [(n, n) for n in (0, 1, 2, 3, 4, 6, 7, 8)] and len(stream.errors) == 1


def test_predict_reports_an_out_of_memory_image_and_classifies_the_rest():
    Path("x").mkdir()
    generate_image(0).save("x/a.png")
    Image.new("1", (15_000, 15_000)).save("x/huge.png")  # 900 MB once it is RGB
    generate_image(1).save("x/z.png")
    overrides = (
        f"weights={save_model(build_small_model(), 'model.ckpt')}",
        "images=x",
        "hydra.run.dir=out",
    )
    output = run_failing_command("predict", *overrides, env={"MEMORY_HEADROOM": str(400 * 2**20)})
    assert "huge.png: out of memory" in output
    assert [row["path"] for row in read_csv_rows("out/predictions.csv")] == ["x/a.png", "x/z.png"]


def build_scaled_model(factor):
    model = build_small_model([8, 8, "M", 16], batch_norm=False)
    with torch.no_grad():
        for name in ("conv1_1", "conv1_2", "conv2_1"):
            model.layers[name].weight.mul_(factor)
    return model


@pytest.mark.parametrize("factor", [10, 100])  # the gradient overflows fp16; the activations do too
def test_fp16_dream_and_probabilities_match_fp32(factor):
    model, image = build_scaled_model(factor), generate_image(0, (32, 32))
    dreams = [
        np.asarray(
            DeepDream(model, "relu2_1", None, hardware).optimize_image(image, 32, 3, 1), float
        )
        for hardware in (FP32, FP16)
    ]
    assert np.abs(dreams[0] - dreams[1]).mean() < 1 < np.abs(dreams[0] - image).mean()
    predictors = Predictor([model], FP32), Predictor([model], FP16)
    probabilities = [predictor([predictor.prepare(image)]).scores.exp() for predictor in predictors]
    torch.testing.assert_close(*probabilities, atol=0.01, rtol=0)


def test_small_gradients_do_not_underflow_in_fp16():
    loss = vgg_lab.PerceptualLoss({"relu2_1": 1e-6}, (), build_scaled_model(1))
    image, target = torch.rand(2, 1, 3, 32, 32)
    fp32_gradient, fp16_gradient = (
        hardware.run_with_fp32_fallback(compute_value_and_grad, lambda x: loss(x, target), image)[1]
        for hardware in (FP32, FP16)
    )
    assert (fp32_gradient - fp16_gradient).norm() < 0.05 * fp32_gradient.norm()


@pytest.mark.parametrize(
    "command_line",
    [
        "predict images=x.png",
        "features images=x.png",
        "explain images=x.png",
        "dream size=16 layer=relu2_1",
        "stylize content=x.png style=x.png size=16",
        "evaluate data=folder data.root=data",
    ],
)
def test_no_command_saves_a_non_finite_result(command_line):
    Path("data/0").mkdir(parents=True)
    generate_image(0).save("x.png")
    generate_image(0).save("data/0/x.png")
    weights = save_model(build_scaled_model(1e20), "model.ckpt")
    assert "NaN" in run_failing_command(
        *command_line.split(), f"weights={weights}", "hydra.run.dir=out"
    )
    assert not [file for file in Path("out").iterdir() if file.suffix in (".png", ".npy")]
    assert not any(read_csv_rows(file) for file in Path("out").glob("*.csv"))
