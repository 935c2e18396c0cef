"""The `callbacks` and `debug` config groups."""

from pathlib import Path

import pytest

from tests.support import (
    TINY,
    assert_same_weights,
    read_csv_rows,
    run_command,
    run_failing_command,
    run_job,
)

pytestmark = pytest.mark.usefixtures("skip_figures")


def test_the_default_callbacks_can_be_removed_without_changing_the_weights():
    default_output = run_command("train", *TINY, "hydra.run.dir=default")
    output = run_command("train", *TINY, "callbacks=none", "hydra.run.dir=none")
    assert "Epoch 1/2" in default_output and "Epoch 1/2" not in output
    assert Path("default/augmented_batch.png").exists()
    assert not Path("none/augmented_batch.png").exists()
    assert_same_weights("default", "none")
    assert read_csv_rows("none/curves.csv")[-1]["epoch"] == "2"


def test_health_patience_is_rejected_without_the_health_check():
    output = run_failing_command("train", *TINY, "callbacks.health_check=null", "health.patience=7")
    assert "health.patience needs callbacks.health_check" in output


def test_overfit_preset_drives_the_loss_to_zero():
    result = run_job("train", "run", *TINY, "debug=overfit", "trainer.max_epochs=-1")
    curves = {row["metric"]: float(row["value"]) for row in read_csv_rows("run/curves.csv")}
    assert curves["train/loss"] < 0.01 and curves["train/top1"] == 1
    assert result["step"] == 100 and "test" not in result


def test_profiler_preset_prints_a_report():
    output = run_command("train", *TINY, "debug=profiler", "trainer.max_epochs=-1")
    assert "Profiler Report" in output and "Trained for 50 steps" in output
