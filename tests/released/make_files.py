"""Generate the fixture files of a release, and record that release's results on them.

    PYTHONPATH=RELEASE_CHECKOUT python tests/released/make_files.py OUTPUT_DIRECTORY/VERSION

The tests never run this script. It documents how their fixture files were generated.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import vgg_lab
from tests.support import (
    generate_image,
    read_csv_rows,
    read_result,
    write_image_dataset,
    write_voc_dataset,
)

BASE_OVERRIDES = (
    "data=digits data.image_size=8 model.layers=[6,M,8] model.hidden=[12] model.dropout=0.1 "
    "data.batch_size=120 trainer.max_epochs=3 trainer=cpu trainer.precision=32-true"
).split()  # 10 steps an epoch
DIRECTORY_DATA = "data=folder data.root=photos data.batch_size=4 data.num_workers=0".split()
# Runs a command, and sends SIGTERM at step 23 of the job that $INTERRUPTED_JOB names.
INTERRUPT_SCRIPT = """
import os, runpy, signal, sys
from vgg_lab.callbacks.checkpoint import RunCheckpoint
original = RunCheckpoint.on_train_batch_end
def interrupt(self, trainer, *args):
    if trainer.global_step == 23 and self.run_directory.path.name == os.environ["INTERRUPTED_JOB"]:
        os.killpg(0, signal.SIGTERM)
    original(self, trainer, *args)
RunCheckpoint.on_train_batch_end = interrupt
runpy.run_module("vgg_lab." + sys.argv.pop(1), run_name="__main__")
"""


def run_subprocess(*arguments, interrupted_job=""):
    environment = os.environ | {"INTERRUPTED_JOB": interrupted_job, "OMP_NUM_THREADS": "1"}
    process = subprocess.run(
        [sys.executable, "-c", INTERRUPT_SCRIPT, *arguments],
        env=environment,
        start_new_session=True,
    )
    assert process.returncode == (143 if interrupted_job else 0)


def remove_absolute_root(run_directory):
    """Make `data.root` relative in a run's config and checkpoints."""
    config = run_directory / "config.yaml"
    config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))
    for file in run_directory.glob("checkpoints/*.ckpt"):
        checkpoint = torch.load(file)
        checkpoint["vgg_lab"]["data"]["root"] = "photos"
        torch.save(checkpoint, file)


def main():
    assert vgg_lab.__version__ == Path(sys.argv[1]).name
    os.makedirs(Path(sys.argv[1]) / "images")
    os.chdir(sys.argv[1])
    for seed in range(3):
        generate_image(seed, (20, 14), (40 + 60 * seed,) * 3).save(f"images/{seed}.png")
    expected = {"predictions": {}, "resumed": {}}

    run_subprocess("train", *BASE_OVERRIDES, "trainer.max_epochs=8", "hydra.run.dir=finished")
    for file_format, name in (
        ("onnx", "model.onnx"),
        ("pt2", "model.pt2"),
        ("torchvision", "model.pth"),
    ):
        run_subprocess(
            "export",
            "weights=finished",
            f"format={file_format}",
            f"hydra.run.dir=work/{file_format}",
        )
        shutil.move(f"work/{file_format}/{name}", name)

    write_voc_dataset(Path("work/voc"))
    arguments = "experiment=localize weights=finished data.root=work/voc optimizer.lr=0.001"
    run_subprocess(
        "train", *arguments.split(), *BASE_OVERRIDES[-2:], "hydra.run.dir=work/localiser"
    )
    localizer = torch.load("work/localiser/checkpoints/best.ckpt")
    localizer["vgg_lab"]["data"]["root"] = "voc"  # it was an absolute path
    torch.save(localizer, "localiser.ckpt")

    for name in ("finished", "model.onnx", "model.pt2", "model.pth", "localiser.ckpt"):
        output_directory = f"work/predict/{name}"
        run_subprocess(
            "predict",
            f"weights={name}",
            "images=images",
            BASE_OVERRIDES[-1],
            f"hydra.run.dir={output_directory}",
        )
        expected["predictions"][name] = read_csv_rows(f"{output_directory}/predictions.csv")

    ema_overrides = ["ema=0.9", "early_stopping=3", "optimizer=sgd"]
    hard_image_overrides = (
        "repeat_hard_images=true progressive_resizing=[0.5,1] model.pool=max "
        "data.augment.trivial=true"
    ).split()
    write_image_dataset(Path("photos"), count=15, suffix="jpg")  # 9 steps an epoch
    variants = {
        "interrupted": DIRECTORY_DATA,
        "averaged": ema_overrides,
        "hard_images": hard_image_overrides,
    }
    for name, overrides in variants.items():
        run_subprocess("train", *BASE_OVERRIDES, *overrides, f"hydra.run.dir={name}", stop=name)
        shutil.copytree(name, f"work/{name}")
        run_subprocess("train", f"resume=work/{name}")
        checkpoint = torch.load(f"work/{name}/checkpoints/last.ckpt")
        torch.save(
            checkpoint.get("current_model_state", checkpoint["state_dict"]), f"{name}_at_the_end.pt"
        )
        result = read_result(f"work/{name}")
        expected["resumed"][name] = result.get("test", result["val"])

    # The first job finishes, the second is interrupted, and the third never starts.
    sweep = ["-m", *BASE_OVERRIDES, "optimizer=sgd", "seed=0,1,2"]
    run_subprocess("train", *sweep, "hydra.sweep.dir=sweep", stop="seed=1")
    shutil.copytree("sweep", "work/sweep")
    run_subprocess("train", *sweep, "hydra.sweep.dir=work/sweep")
    expected["sweep"] = [read_result(f"work/sweep/seed={seed}")["test"] for seed in range(3)]

    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    shutil.rmtree("work")
    # These are large, or describe the machine.
    for pattern in ("events.out.*", "*.png", "*_*.csv", "run.log", ".lock"):
        for file in Path().glob(f"*/**/{pattern}"):
            if file.parent.name != "images":
                file.unlink()
    remove_absolute_root(Path("interrupted"))
    multirun_config = Path("sweep/multirun.yaml")
    multirun_config.write_text(re.sub(r"(cwd|path): /.*", r"\1: .", multirun_config.read_text()))
    for file in Path().rglob("result.json"):
        result = json.loads(file.read_text()) | {"platform": "Linux", "cpu": "x86_64"}
        file.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
