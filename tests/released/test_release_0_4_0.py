"""Release 0.4.0 was the last to write checkpoint format 2. Its interrupted run has data=folder."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import vgg_lab
from tests.released.test_release_0_1_0 import FP32, assert_same_scores
from tests.support import load_run_checkpoint, read_csv_rows, read_result, run_command, run_job

RELEASE_DIRECTORY = Path(__file__).parent / "0.4.0"
EXPECTED = json.loads((RELEASE_DIRECTORY / "expected.json").read_text())


@pytest.fixture(autouse=True)
def copy_files(tmp_path):
    shutil.copytree(RELEASE_DIRECTORY, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("weights", ["finished", "model.onnx", "model.pt2", "model.pth"])
def test_weights_predict_as_before(weights):
    run_job("predict", "out", f"weights={weights}", "images=images", FP32)
    rows = read_csv_rows("out/predictions.csv")
    for row, expected in zip(rows, EXPECTED["predictions"][weights], strict=True):
        assert row["label"] == expected["label"]
        assert float(row["probability"]) == pytest.approx(float(expected["probability"]), abs=1e-4)


def test_an_interrupted_run_on_image_files_ends_on_the_same_weights():
    assert load_run_checkpoint("interrupted")["vgg_lab"]["format_version"] == 2
    output = run_command("train", "resume=interrupted")
    assert "Resuming at step 23" in output and "have changed" not in output
    trained, expected = load_run_checkpoint("interrupted"), torch.load("interrupted_at_the_end.pt")
    torch.testing.assert_close(trained["state_dict"], expected, atol=1e-3, rtol=0)
    assert_same_scores(
        read_result("interrupted")["val_selected"], EXPECTED["resumed"]["interrupted"]
    )
    assert vgg_lab.load_model("interrupted").class_names == ["blue", "green", "red"]


def test_a_sweep_is_continued():
    command = read_result("sweep/seed=0")["command"].replace("'", "").split()
    output = run_command("train", *command[3:])
    assert "seed=0 has already finished" in output and "Resuming at step 23" in output
    assert [row["runs"] for row in read_csv_rows("sweep/report.csv")] == ["3"]
    for seed, scores in enumerate(EXPECTED["sweep"]):
        assert_same_scores(read_result(f"sweep/seed={seed}")["test"], scores)
