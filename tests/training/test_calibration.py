"""Temperature scaling, the novelty detector and their metrics."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics as reference

import vgg_lab
from tests.support import (
    TINY,
    load_run_checkpoint,
    read_csv_rows,
    read_result,
    run_command,
    run_job,
)
from vgg_lab.deploy.formats import WRITERS, open_export
from vgg_lab.evaluation.accumulator import PredictionAccumulator
from vgg_lab.evaluation.calibration import fit_temperature, fit_temperature_and_offsets
from vgg_lab.evaluation.result import EvaluationResult, build_result_columns
from vgg_lab.models.novelty import fit_detector


def sample_calibrated_logits(count, class_count):
    """Return random logits, and labels sampled from their softmax."""
    torch.manual_seed(0)
    logits = 3 * torch.randn(count, class_count)
    return logits, torch.multinomial(logits.softmax(1), 1)[:, 0]


def compute_metrics(logits, labels):
    accumulator = PredictionAccumulator()
    accumulator.update(build_result_columns(logits, labels, None, None), torch.arange(len(labels)))
    return EvaluationResult.from_rows(*accumulator.pop_rows(), logits.shape[1]).compute_metrics()


@pytest.mark.parametrize("factor", [0.3, 1, 4])
def test_temperature_inverts_logit_scaling(factor):
    logits, labels = sample_calibrated_logits(4000, 10)
    assert fit_temperature(factor * logits, labels) == pytest.approx(factor, rel=0.05)


def test_small_perfectly_classified_set_gives_bounded_confidence():
    logits, labels = torch.eye(2).repeat(9, 1), torch.arange(2).repeat(9)
    confidence = (logits / fit_temperature(logits, labels)).softmax(1).max()
    assert confidence == pytest.approx(19 / 20, abs=1e-3)  # Laplace's rule of succession


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("class_count", [2, 7])
def test_the_metrics_agree_with_scikit_learn(class_count):
    logits, labels = sample_calibrated_logits(500, class_count)
    labels, predicted_labels = (
        labels.clamp(max=5),
        logits.argmax(1),
    )  # The last class is only predicted.
    metrics = compute_metrics(10 * logits, labels)  # Most probabilities are then rounded to 1.
    assert metrics["macro_f1"] == pytest.approx(
        reference.f1_score(labels, predicted_labels, average="macro")
    )
    assert metrics["balanced_accuracy"] == pytest.approx(
        reference.balanced_accuracy_score(labels, predicted_labels)
    )
    log_odds = logits[:, 1] - logits[:, 0]
    expected = reference.roc_auc_score(labels, log_odds) if class_count == 2 else None
    assert metrics.get("roc_auc") == pytest.approx(expected, abs=1e-4)


def test_calibration_error_weights_bins_by_sample_count():
    logits = torch.tensor([[0.9, 0.1]] * 30 + [[0.55, 0.45]] * 10).log()
    labels = torch.tensor([0] * 15 + [1] * 15 + [0] * 10)
    assert compute_metrics(logits, labels)["calibration_error"] == pytest.approx(
        0.75 * 0.4 + 0.25 * 0.45
    )


def test_detector_has_a_five_percent_false_positive_rate():
    torch.manual_seed(0)
    basis = torch.randn(8, 100)
    training, held_out, unseen = (
        torch.randn(3, 2000, 8) @ basis + 0.3 * torch.randn(3, 2000, 100)
    ).unbind()
    detector = fit_detector(training, held_out, 2)
    assert (detector(unseen) > 1).float().mean() == pytest.approx(0.05, abs=0.015)
    assert (detector(torch.randn(100, 100)) > 1).all()
    assert fit_detector(training, held_out[:18], 2) is None


def test_a_run_is_calibrated_in_every_command_and_export(digits_run, tmp_path):
    result, model = read_result(digits_run), vgg_lab.load_model(digits_run)
    assert model.temperature == result["temperature"] != 1
    uncalibrated = run_job("evaluate", "raw", f"weights={digits_run}/checkpoints/last.ckpt")["test"]
    assert result["test"]["calibration_error"] < uncalibrated["calibration_error"] / 4
    evaluation = run_job("evaluate", "best", f"weights={digits_run}", "trainer.precision=32")[
        "test"
    ]
    assert evaluation["loss"] == pytest.approx(result["test"]["loss"], rel=1e-4)
    mirrored = np.random.default_rng(0).integers(0, 256, (8, 4, 3), np.uint8)
    mirrored = np.hstack([mirrored, mirrored[:, ::-1]])
    center, dense = (model.predict(mirrored, name).probability for name in ("center", "dense"))
    assert dense == pytest.approx(center, abs=0.01)
    images = torch.rand(3, 3, 8, 8)
    expected = model.run(images) / model.temperature
    torch.testing.assert_close(model(images), expected)
    for export_format, name in (("onnx", "a.onnx"), ("pt2", "a.pt2"), ("torchvision", "a.pth")):
        WRITERS[export_format](model, tmp_path / name)
        readers = [open_export, *([] if export_format == "onnx" else [vgg_lab.load_model])]
        for read in readers:
            torch.testing.assert_close(
                read(tmp_path / name)(images), expected, atol=1e-3, rtol=1e-3
            )


def test_calibration_is_skipped_without_validation_images():
    output = run_command("train", *TINY, "data.val_fraction=0", "hydra.run.dir=all")
    assert "not calibrated" in output and read_result("all")["temperature"] is None
    assert "novelty" not in load_run_checkpoint("all", "best")


def test_predict_flags_out_of_distribution_images(digits_run, tmp_path):
    test = vgg_lab.ImageDataModule("digits").get_split("test")
    for name in ("digits", "noise"):
        (tmp_path / name).mkdir()
    for index in range(60):
        test.images.read(index).save(f"digits/{index}.png")
        noise = np.random.default_rng(index).integers(0, 256, (8, 8, 3), np.uint8)
        Image.fromarray(noise).save(f"noise/{index}.png")
    flags = []
    for protocol in ("center", "multicrop"):
        overrides = [f"weights={digits_run}", "images=[digits,noise]", f"protocol={protocol}"]
        result = run_job("predict", protocol, *overrides)
        flags.append(
            [json.loads(row["unknown"]) for row in read_csv_rows(f"{protocol}/predictions.csv")]
        )
        assert result["unknown"] == sum(flags[-1])
    assert flags[0] == flags[1] and sum(flags[0][:60]) <= 9 and sum(flags[0][60:]) >= 40


def test_top5_is_omitted_for_few_classes(image_run, digits_run):
    assert "top-5" not in (image_run / "run.log").read_text() + run_command(
        "evaluate", f"weights={image_run}"
    )
    assert "top5" not in run_command("report", image_run, "--out", "report")
    assert "top-5" in (digits_run / "run.log").read_text()
    assert (digits_run / "test_reliability.png").exists()


@pytest.mark.parametrize("removed_fraction", [1.0, 0.3])
def test_offsets_restore_the_class_frequencies(removed_fraction):
    torch.manual_seed(0)
    log_priors = torch.tensor([0.9, 0.08, 0.02]).log()
    log_priors -= log_priors.mean()
    true_logits = torch.randn(4000, 3) + log_priors
    labels = torch.multinomial(true_logits.softmax(1), 1)[:, 0]
    logits = 2 * (true_logits - removed_fraction * log_priors)
    temperature, offsets = fit_temperature_and_offsets(logits, labels, log_priors)
    assert temperature == pytest.approx(2, rel=0.1)
    errors = (logits / temperature + offsets).softmax(1) - true_logits.softmax(1)
    assert errors.abs().mean() < 0.01


def test_balanced_run_is_calibrated_and_recalls_the_rare_class(tmp_path):
    generator, arrays = np.random.default_rng(0), {}
    for split, count in (("train", 600), ("val", 600), ("test", 600)):
        labels = (np.arange(count) % 10 == 0).astype(np.int64)
        brightness = generator.normal(100 + 20 * labels, 20)  # The classes overlap.
        pixels = brightness[:, None, None, None] + generator.normal(0, 20, (count, 8, 8, 3))
        arrays |= {f"{split}_images": pixels.clip(0, 255).astype(np.uint8)}
        arrays |= {f"{split}_labels": labels}
    np.savez("data.npz", **arrays)
    overrides = "data=folder data.root=data.npz data.augment.area=null data.resize=8"
    overrides += " data.num_workers=0 balance_classes=true trainer.max_epochs=4"
    result = run_job("train", "balanced", *TINY, *overrides.split())
    rows = read_csv_rows("balanced/test_predictions.csv")
    flagged = [row for row in rows if row["label"] == "1"]
    true_positive_count = sum(row["true_label"] == "1" for row in flagged)
    assert true_positive_count / 60 > 0.4  # The optimal balanced rule has a recall of 0.69.
    mean_probability = np.mean([float(row["probability"]) for row in flagged])
    assert mean_probability == pytest.approx(true_positive_count / len(flagged), abs=0.06)

    model = vgg_lab.load_model("balanced")
    images = torch.from_numpy(arrays["test_images"]).permute(0, 3, 1, 2) / 255
    logits = model(images).detach()
    assert logits.softmax(1)[:, 1].mean() == pytest.approx(0.1, abs=0.02)
    predicted_labels = [prediction.label for prediction in model.predict(images[:40])]
    assert predicted_labels == [row["label"] for row in rows[:40]]
    for export_format, name in (("pt2", "model.pt2"), ("torchvision", "model.pth")):
        WRITERS[export_format](model, tmp_path / name)
        for exported in (open_export(tmp_path / name), loaded := vgg_lab.load_model(name)):
            torch.testing.assert_close(exported(images), logits, atol=1e-4, rtol=0)
        assert torch.equal(loaded.logit_offsets, model.logit_offsets)
    WRITERS["onnx"](model, tmp_path / "model.onnx")
    evaluation = run_job(
        "evaluate", "scored", "weights=model.onnx", "data=folder", "data.root=data.npz"
    )
    for name in ("loss", "balanced_accuracy"):
        assert evaluation["test"][name] == pytest.approx(result["test"][name], abs=0.01)
