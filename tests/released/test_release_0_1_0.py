"""Files that release 0.1.0 wrote must open, score and resume as they did then.

`make_files.py` generated them, and recorded that release's results in `expected.json`.
"""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

from tests.support import (
    load_run_checkpoint,
    read_csv_rows,
    read_result,
    run_command,
    run_failing_command,
    run_job,
    write_image_dataset,
)
from vgg_lab.runs.directory import RunDirectory

RELEASE_DIRECTORY = Path(__file__).parent / "0.1.0"
EXPECTED = json.loads((RELEASE_DIRECTORY / "expected.json").read_text())
FP32 = "trainer.precision=32-true"


@pytest.fixture(autouse=True)
def copy_files(tmp_path):
    shutil.copytree(RELEASE_DIRECTORY, tmp_path, dirs_exist_ok=True)


def assert_same_scores(actual, expected):
    """Compare with a tolerance: rounding on another CPU can change up to two predictions."""
    assert actual["count"] == expected["count"]
    assert actual["loss"] == pytest.approx(expected["loss"], abs=1e-3)
    assert actual["top1"] == pytest.approx(expected["top1"], abs=2.5 / expected["count"])


def evaluate_uncalibrated(directory):
    """Return the test metrics of a run's best checkpoint with its temperature reset to 1."""
    checkpoint = load_run_checkpoint(directory, "best")
    checkpoint["vgg_lab"]["temperature"] = 1.0
    torch.save(checkpoint, f"{directory}.ckpt")
    scores = run_job("evaluate", f"{directory}_raw", f"weights={directory}.ckpt", FP32)["test"]
    assert scores["top1"] == read_result(directory)["test"]["top1"]
    return scores


@pytest.mark.parametrize("weights", EXPECTED["predictions"])
def test_weights_predict_as_before(weights):
    run_job("predict", "out", f"weights={weights}", "images=images", FP32)
    rows = read_csv_rows("out/predictions.csv")
    for actual, expected in zip(rows, EXPECTED["predictions"][weights], strict=True):
        for column, value in expected.items():
            if column.startswith(("path", "label")):
                assert actual[column] == value
            else:  # a probability, or a box coordinate rounded to 0.1 pixels
                tolerance = 1e-4 if column.startswith("probability") else 0.11
                assert float(actual[column]) == pytest.approx(float(value), abs=tolerance)


@pytest.mark.parametrize(("weights", "split"), [("finished", "val"), ("model.onnx", "test")])
def test_evaluate_finds_the_same_held_out_images(weights, split):
    result = run_job("evaluate", "out", f"weights={weights}", f"split={split}", FP32)
    assert_same_scores(result.get(split) or result["test"], read_result("finished")[split])


@pytest.mark.parametrize("name", ["interrupted", "averaged"])
def test_an_interrupted_run_ends_on_the_same_weights(name):
    run_command("train", f"resume={name}")
    result, checkpoint = read_result(name), load_run_checkpoint(name)
    assert (result["status"], result["step"]) == ("finished", 30)
    # With ema=, state_dict holds the average and current_model_state the trained weights.
    trained = checkpoint["current_model_state" if name == "averaged" else "state_dict"]
    torch.testing.assert_close(trained, torch.load(f"{name}_at_the_end.pt"), atol=1e-3, rtol=0)
    if name == "interrupted":
        assert_same_scores(evaluate_uncalibrated(name), EXPECTED["resumed"][name])


def test_a_finished_run_is_unchanged_or_extended():
    assert "has finished" in run_command("train", "resume=finished")
    run_command("train", "resume=finished", "trainer.max_epochs=9")
    assert read_result("finished")["step"] == 90


def test_a_sweep_is_continued():
    command = read_result("sweep/seed=0")["command"].replace("'", "").split()
    finished_checkpoint = Path("sweep/seed=0/checkpoints/last.ckpt").read_bytes()
    output = run_command("train", *command[3:])
    assert "Resuming at step 23" in output and "3 finished" in output
    assert Path("sweep/seed=0/checkpoints/last.ckpt").read_bytes() == finished_checkpoint
    (row,) = read_csv_rows("sweep/report.csv")
    assert row["runs"] == "3" and "test_loss" not in row  # Only two of the losses are calibrated.
    for seed, scores in enumerate(EXPECTED["sweep"]):
        assert_same_scores(evaluate_uncalibrated(f"sweep/seed={seed}"), scores)


def test_a_sweep_on_image_files_is_recognized_without_the_cifar_shift():
    directory = RunDirectory(Path("sweep/seed=1"))
    shutil.rmtree(directory.last_checkpoint.parent)
    config = directory.read_config()
    config["choices"]["data"] = "folder"
    root = write_image_dataset(Path("dataset").absolute(), 4)
    config["data"] |= {"source": "folder", "root": str(root), "val_fraction": 0.2}
    config["data"]["augment"] |= {"area": [0.4, 1.0], "flip": True, "shift": 0}
    directory.write_config(config)
    shutil.rmtree("sweep/seed=0")
    command = read_result(directory.path)["command"].replace("'", "").split()[3:]
    arguments = [argument for argument in command if not argument.startswith(("data=", "seed="))]
    arguments += ["data=folder", "data.root=dataset", "seed=choice(1)"]
    output = run_failing_command("train", *arguments, "data.augment.shift=2")
    assert "give that run's values: data.augment.shift=0" in output
    assert "1 finished" in run_command("train", *arguments)


def test_the_files_contain_no_absolute_path():
    for file in filter(Path.is_file, RELEASE_DIRECTORY.parent.glob("0.*/**/*")):
        contents = [file.read_bytes()]
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                contents = [archive.read(name) for name in archive.namelist()]
        for directory in (b"/tmp/", b"/home/", b"/root/", b"/work/", b"site-packages"):
            assert not any(directory in content for content in contents), file
