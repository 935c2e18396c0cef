"""Every command on a real GPU, against the CPU."""

import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from lightning import Trainer
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from PIL import Image

import vgg_lab
from tests.support import (
    COLORS,
    TINY,
    build_small_model,
    find_free_port,
    read_csv_rows,
    run_command,
    run_job,
    save_model,
    write_image_dataset,
    write_voc_dataset,
)

pytestmark = pytest.mark.gpu
ON_GPU = [*TINY, "trainer.accelerator=gpu"]


@pytest.fixture
def weights():
    write_image_dataset("images", 4)
    model = build_small_model()
    model.class_names = list(COLORS)
    return f"weights={save_model(model, 'model.ckpt')}"


def run_on_both_devices(command, *overrides):
    """Return the fp32 results in the run directories gpu and cpu."""
    overrides = [*overrides, "trainer.precision=32-true"]
    results = [
        run_job(command, name, *overrides, f"trainer.accelerator={name}") for name in ("gpu", "cpu")
    ]
    assert torch.cuda.get_device_name() in results[0]["hardware"]
    return results


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_every_precision_converges_and_evaluates_on_the_cpu(precision):
    result = run_job(
        "train", "a", "experiment=quickstart", "trainer=gpu", f"trainer.precision={precision}"
    )
    assert result["precision"] == precision and result["test"]["top1"] > 0.97
    on_cpu = run_job("evaluate", "b", "weights=a", "trainer.accelerator=cpu")["test"]
    assert on_cpu["top1"] == pytest.approx(result["test"]["top1"], abs=0.01)


def test_fp32_training_matches_the_cpu():
    overrides = [*TINY, "model.dropout=0", "optimizer=sgd", "data.augment.trivial=true"]
    on_gpu, on_cpu = run_on_both_devices("train", *overrides)
    assert on_gpu["test"]["loss"] == pytest.approx(on_cpu["test"]["loss"], rel=5e-3)


@pytest.mark.parametrize("protocol", ["center", "six_views", "both"])
def test_evaluate_matches_the_cpu(protocol, weights):
    overrides = [weights, "data=folder", "data.root=images", f"protocol={protocol}", "split=all"]
    on_gpu, on_cpu = run_on_both_devices("evaluate", *overrides)
    assert on_gpu["all"]["loss"] == pytest.approx(on_cpu["all"]["loss"], rel=1e-4)


def test_predict_matches_the_cpu(weights):
    run_on_both_devices("predict", weights, "images=images")
    pairs = zip(
        read_csv_rows("gpu/predictions.csv"), read_csv_rows("cpu/predictions.csv"), strict=True
    )
    for actual, expected in pairs:
        assert actual["label"] == expected["label"]
        assert float(actual["probability"]) == pytest.approx(float(expected["probability"]), 1e-3)


def test_features_match_the_cpu(weights):
    run_on_both_devices("features", weights, "images=images", "layers=[conv1_1,fc6]")
    for name in ("conv1_1.npy", "fc6.npy"):
        np.testing.assert_allclose(np.load(f"gpu/{name}"), np.load(f"cpu/{name}"), atol=1e-4)


@pytest.mark.parametrize(
    "arguments",
    [
        "explain images=images/red/0.png",
        "dream images=images/red/0.png size=24 steps=2",
        "stylize content=images/red/0.png style=images/blue/0.png size=24 steps=3",
    ],
    ids=lambda arguments: arguments.split()[0],
)
def test_images_match_the_cpu(arguments, weights):
    run_on_both_devices(*arguments.split(), weights)
    files = list(Path("cpu").glob("*.png"))
    assert files
    for file in files:
        expected, actual = (
            np.asarray(Image.open(f"{directory}/{file.name}"), float)
            for directory in ("cpu", "gpu")
        )
        assert np.abs(actual - expected).mean() < 1


def test_finetuning_compression_and_export_run_in_sequence(weights):
    write_image_dataset("set", 24, seed=1)
    tuned = run_job("train", "tuned", "experiment=finetune", weights, "data.root=set")
    assert tuned["val"]["top1"] > 0.8
    output = run_command(
        "train", "experiment=compress", "weights=tuned", "speedup=2", "hydra.run.dir=small"
    )
    assert "without CUDA graphs" not in output
    assert run_job("export", "exported", "weights=small")["status"] == "finished"


def test_localization_replays_its_steps(weights):
    write_voc_dataset(Path("voc"), count=40)
    overrides = ["experiment=localize", weights, "data.root=voc", "data.batch_size=8"]
    assert run_job("train", "a", *overrides, "trainer.max_steps=8", "cuda_graphs=true")["step"] == 8


def test_a_timm_model_with_a_teacher_replays_its_steps():
    run_job("train", "teacher", *ON_GPU)
    overrides = ["model=timm", "model.name=test_resnet", "data=digits", "teacher=teacher"]
    result = run_job("train", "a", *overrides, "trainer.max_epochs=3", "cuda_graphs=true")
    assert result["test"]["top1"] > 0.5


def test_a_compiled_model_replays_its_steps():
    result = run_job(
        "train", "a", *ON_GPU, "compile=true", "cuda_graphs=true", "trainer.max_epochs=6"
    )
    assert result["test"]["top1"] > 0.8


def test_doctor_passes():
    assert "All checks passed." in run_command("doctor")


def test_ddp_over_nccl_gives_the_same_weights_with_and_without_graphs():
    variables = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
        "GROUP_RANK": "0",
    }
    variables |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    states = []
    for cuda_graphs in (True, False):
        module = vgg_lab.Classifier(
            build_small_model(classes=10, size=8, batch_norm=True), cuda_graphs=cuda_graphs
        )
        with (
            mock.patch.dict(os.environ, variables),
            torch.backends.cudnn.flags(True, False, deterministic=True),
        ):
            Trainer(
                accelerator="cuda",
                devices=1,
                strategy=DDPStrategy(gradient_as_bucket_view=True),
                plugins=[TorchElasticEnvironment()],
                precision="bf16-mixed",
                max_steps=8,
                logger=False,
                enable_checkpointing=False,
            ).fit(module, vgg_lab.ImageDataModule("digits", image_size=8))
        states.append(module.net.state_dict())
    torch.distributed.destroy_process_group()
    torch.testing.assert_close(*states, rtol=0, atol=0)
