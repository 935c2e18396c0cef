"""Crops that are decoded on the device match the CPU reader's."""

from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback
from PIL import Image

from tests import simulated_gpu
from tests.support import generate_image, run_failing_command, run_job

pytestmark = pytest.mark.usefixtures("skip_figures")

OVERRIDES = "data=folder data.root=images data.image_size=32 data.batch_size=16 model=tiny".split()
OVERRIDES += ["trainer.max_epochs=1", "data.val_fraction=0", "data.num_workers=2"]
OVERRIDES += ["data.augment.flip=true", f"+callbacks.save._target_={__name__}.SaveBatches"]


class SaveBatches(Callback):
    def __init__(self):
        self.batches = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batches.append(batch.images.cpu())
        path = Path(trainer.logger.save_dir, "batches.pt")
        torch.save((torch.cat(self.batches), simulated_gpu.COUNTS["decoded"]), path)


def write_images():
    """Write 32 files: all eight orientations, and each format that needs CPU decoding."""
    for index in range(32):
        directory = Path("images", "ab"[index % 2])
        directory.mkdir(parents=True, exist_ok=True)
        image, exif = generate_image(index, (60, 45)), Image.Exif()
        exif[274] = index % 8 + 1
        options = {"exif": exif, "quality": 95, "subsampling": 0}
        if index == 24:
            options["comment"] = "unsupported by nvJPEG"
        options["progressive"] = index == 25
        image = image.convert({26: "L", 27: "CMYK"}.get(index, "RGB"))
        image.save(directory / f"{index}.{'png' if index == 28 else 'jpg'}", **options)


@pytest.mark.parametrize(
    "environment",
    [{"SIMULATED_GPU": "1"}, pytest.param({}, marks=pytest.mark.gpu)],
    ids=["sim", "cuda"],
)
@pytest.mark.parametrize("resize_mode", ["crop", "stretch"])
def test_crops_match_the_cpu_reader(resize_mode, environment):
    write_images()
    overrides = [*OVERRIDES, f"data.resize_mode={resize_mode}", "data.augment.area=[0.6,1]"]
    run_job("train", "gpu", *overrides, "data.gpu_decoding=true", env=environment)
    run_job("train", "cpu", *overrides, "trainer=cpu")
    (actual, decoded_count), (expected, _) = (
        torch.load(f"{directory}/batches.pt") for directory in ("gpu", "cpu")
    )
    assert decoded_count == (29 if environment else 0)
    errors = 255 * (actual - expected).abs().flatten(1).numpy()
    assert len(errors) == 32 and np.all(errors.mean(1) < 1) and errors.max() < 6


def test_error_names_the_truncated_file():
    write_images()
    file = Path("images/a/0.jpg")
    file.write_bytes(file.read_bytes()[:-200])
    assert "0.jpg" in run_failing_command(
        "train", *OVERRIDES, "data.gpu_decoding=true", env={"SIMULATED_GPU": "1"}
    )
