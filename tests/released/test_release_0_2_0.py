"""Release 0.2.0 added calibration at the end of a run. Only its run directories are stored."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.released.test_release_0_1_0 import FP32, assert_same_scores
from tests.support import load_run_checkpoint, read_csv_rows, read_result, run_command, run_job

RELEASE_DIRECTORY = Path(__file__).parent / "0.2.0"
EXPECTED = json.loads((RELEASE_DIRECTORY / "expected.json").read_text())


@pytest.fixture(autouse=True)
def copy_files(tmp_path):
    shutil.copytree(RELEASE_DIRECTORY, tmp_path, dirs_exist_ok=True)


def test_a_finished_run_predicts_as_before():
    run_job("predict", "out", "weights=finished", "images=images", FP32)
    rows = read_csv_rows("out/predictions.csv")
    for actual, expected in zip(rows, EXPECTED["predictions"]["finished"], strict=True):
        assert actual["label"] == expected["label"]
        assert float(actual["probability"]) == pytest.approx(
            float(expected["probability"]), abs=1e-4
        )


def test_an_interrupted_run_ends_on_the_same_weights():
    run_command("train", "resume=interrupted")
    trained, expected = load_run_checkpoint("interrupted"), torch.load("interrupted_at_the_end.pt")
    torch.testing.assert_close(trained["state_dict"], expected, atol=1e-3, rtol=0)
    assert_same_scores(read_result("interrupted")["test"], EXPECTED["resumed"]["interrupted"])


def test_a_sweep_is_continued():
    command = read_result("sweep/seed=0")["command"].replace("'", "").split()
    output = run_command("train", *command[3:])
    assert "Resuming at step 23" in output and "3 finished" in output
    assert [row["runs"] for row in read_csv_rows("sweep/report.csv")] == ["3"]
    for seed, scores in enumerate(EXPECTED["sweep"]):
        assert_same_scores(read_result(f"sweep/seed={seed}")["test"], scores)
