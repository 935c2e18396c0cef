"""Imbalanced classes, thresholds and custom metrics."""

from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

import vgg_lab
from tests.support import (
    TINY,
    read_csv_rows,
    read_result,
    run_command,
    run_failing_command,
    run_job,
    write_image_dataset,
)
from vgg_lab.evaluation.thresholds import choose_threshold

FP32 = "trainer.precision=32"


@pytest.fixture(scope="module")
def imbalanced_run(tmp_path_factory):
    """A run on two classes that overlap, at 5:1."""
    directory = tmp_path_factory.mktemp("imbalanced")
    for seed, split in enumerate(("train", "val", "test")):
        write_image_dataset(directory / split, 50, {"good": (128, 128, 128)}, seed)
        write_image_dataset(directory / split, 10, {"defect": (146, 128, 128)}, seed)
    overrides = "data=folder model=tiny data.image_size=8 data.num_workers=0 trainer.max_epochs=5"
    run = tmp_path_factory.mktemp("run")
    output = run_command(
        "train", *overrides.split(), f"data.root={directory}", FP32, f"hydra.run.dir={run}"
    )
    return run, directory, output


def test_the_defaults_balance_the_classes_and_store_a_threshold(imbalanced_run):
    run, directory, output = imbalanced_run
    result = read_result(run)
    assert result["balance_classes"] and result["objective"] == "balanced_accuracy"
    assert "balanced accuracy" in next(x for x in output.splitlines() if x.startswith("test"))
    assert result["test"]["per_class"]["defect"]["recall"] >= 0.6
    assert (run / "test_roc_pr.png").exists()
    for prediction in vgg_lab.load_model(run).predict(directory / "test"):
        is_defect = dict(prediction.top)["defect"] > result["thresholds"]["defect"]
        assert (prediction.label == "defect") == is_defect


def test_evaluate_chooses_a_threshold_that_predict_and_export_use(imbalanced_run):
    import onnxruntime
    from PIL import Image

    run, directory, _ = imbalanced_run
    result = run_job("evaluate", "point", f"weights={run}", "recall=1", "split=val", FP32)
    assert result["test"]["per_class"]["defect"]["recall"] == 1
    expected = {row["path"]: row["label"] for row in read_csv_rows("point/predictions.csv")}
    threshold = f"threshold={{defect:{result['thresholds']['defect']}}}"
    run_job("predict", "out", f"weights={run}", f"images={directory}/val", threshold, FP32)
    assert {row["path"]: row["label"] for row in read_csv_rows("out/predictions.csv")} == expected
    run_job("export", "export", "weights=point/model.ckpt", "pipeline=true")
    session = onnxruntime.InferenceSession("export/model.onnx")
    assert [output.name for output in session.get_outputs()][-1] == "unknown"
    labels = [session.run(["label"], {"image": np.asarray(Image.open(p))})[0] for p in expected]
    assert np.mean(np.array(labels) == list(expected.values())) > 0.95


def test_a_threshold_is_rejected_for_ten_classes(digits_run):
    output = run_failing_command("evaluate", f"weights={digits_run}", "recall=0.9")
    assert "recall= needs two classes" in output


@pytest.mark.parametrize("seed", range(5))
def test_thresholds_match_scikit_learns_curves(seed):
    generator = np.random.default_rng(seed)
    truth = (generator.random(80) < 0.3).astype(float)
    logits = (generator.normal(size=80) + 2 * truth).round(1)
    precisions, recalls, _ = metrics.precision_recall_curve(truth, logits)

    def decide(*arguments):
        return 1 / (1 + np.exp(-logits)) > choose_threshold(logits, truth, *arguments)

    best_f1 = (2 * precisions * recalls / (precisions + recalls + 1e-12)).max()
    assert metrics.f1_score(truth, decide("f1")) == pytest.approx(best_f1)
    assert metrics.precision_score(truth, decide("recall", 0.9)) == precisions[recalls >= 0.9].max()
    assert metrics.recall_score(truth, decide("precision", 0.6)) == recalls[precisions >= 0.6].max()


def test_five_positive_images_give_a_threshold_near_the_optimum():
    generator, truth = np.random.default_rng(0), np.repeat([1.0, 0.0], [5, 100])
    samples = generator.normal(size=(200, 105)) + 3 * truth
    thresholds = np.array([choose_threshold(row, truth, "balanced_accuracy") for row in samples])
    assert np.abs(np.log(thresholds / (1 - thresholds)) - 1.5).mean() < 0.25


class LogsLabelMean(vgg_lab.Classifier):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        split = "test" if self.trainer.testing else "val"
        self.log(f"{split}/label_mean", batch.labels.float().mean())
        self.log(f"{split}/step_error", float(self.global_step))


def test_custom_metrics_reach_the_result_the_console_the_report_and_the_objective(skip_figures):
    overrides = [*TINY, f"+module._target_={__name__}.LogsLabelMean", "trainer.devices=2"]
    output = run_command("train", *overrides, "objective=step_error", "hydra.run.dir=run")
    result = read_result("run")
    labels = [int(row["true_label"]) for row in read_csv_rows("run/test_predictions.csv")]
    assert result["test"]["label_mean"] == pytest.approx(np.mean(labels))
    assert result["best_step"] == 10 and "label_mean" in result["val"]
    assert all(
        "label_mean" in x for x in output.splitlines() if x.startswith(("test", "Epoch 2/2: t"))
    )
    assert "test label_mean" in run_command("report", "run")
    assert "test_label_mean" in Path("run/report.csv").read_text()
    output = run_failing_command("train", *overrides[:-1], "objective=label_men")
    assert "nothing logged val/label_men" in output


def test_fine_tuning_reports_the_classes_that_it_drops(image_run, skip_figures):
    write_image_dataset("two", 6, {"red": (190, 70, 70), "blue": (70, 70, 190)}, seed=5)
    overrides = "experiment=finetune data.root=two trainer.max_epochs=1 data.num_workers=0".split()
    assert "green. They are dropped" in run_command("train", *overrides, f"weights={image_run}")
