import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchmetrics.functional.classification import multiclass_accuracy
from torchvision.transforms import functional

import vgg_lab
from tests.support import (
    COLORS,
    Command,
    build_small_model,
    generate_image,
    read_csv_rows,
    read_result,
    run_failing_command,
    run_job,
    save_model,
    write_image_dataset,
)
from vgg_lab.evaluation import dense
from vgg_lab.evaluation.accumulator import PredictionAccumulator
from vgg_lab.evaluation.paper_results import get_paper_metrics
from vgg_lab.evaluation.predictor import Predictor
from vgg_lab.evaluation.result import (
    EvaluationResult,
    build_result_columns,
    compute_confidence_interval,
)
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.hardware import choose_hardware

CPU = choose_hardware("cpu", precision="32-true")
FP32 = "trainer.precision=32-true"


def predict_probabilities(models, image, protocol, scales=None):
    predictor = Predictor(models, CPU, protocol, scales)
    return predictor([predictor.prepare(image)]).scores[0].exp()


@torch.no_grad()
def test_every_protocol_matches_the_papers_definition():
    model, image, scales = build_small_model(), generate_image(0, (50, 30)), [20, 24]
    scaled = [functional.to_tensor(functional.resize(image, scale)) for scale in scales]
    views = scaled + [view.flip(2) for view in scaled]
    offsets = [
        [np.linspace(0, length - 16, 5).round().astype(int) for length in view.shape[1:]]
        for view in scaled
    ]
    grid = [
        view[:, y : y + 16, x : x + 16]
        for view, (ys, xs) in zip(scaled, offsets, strict=True)
        for y in ys
        for x in xs
    ]
    expected = {
        "center": model(torch.stack([functional.center_crop(view, 16) for view in scaled]))
        .softmax(1)
        .mean(0),
        "dense": torch.cat([model(view[None]) for view in views]).softmax(1).mean(0),
        "multicrop": model(torch.stack(grid + [crop.flip(2) for crop in grid])).softmax(1).mean(0),
    }
    expected["both"] = (expected["dense"] + expected["multicrop"]) / 2
    for protocol, value in expected.items():
        torch.testing.assert_close(
            predict_probabilities([model], image, protocol, scales), value, atol=1e-3, rtol=0
        )


def test_an_ensemble_averages_probabilities_of_models_with_different_input_sizes():
    models, image = [build_small_model(), build_small_model(size=24, seed=1)], generate_image(0)
    members = torch.stack([predict_probabilities([model], image, "center") for model in models])
    torch.testing.assert_close(predict_probabilities(models, image, "center"), members.mean(0))
    models[1].class_names = ["2", "1", "0"]
    with pytest.raises(UserError, match="same classes"):
        Predictor(models, CPU)


@pytest.mark.parametrize("shape", [(20, 403), (403, 20)])
@pytest.mark.parametrize("layers", [[8, "M", 8, 8, "M"], ["W", "8k5s2", 8]])
def test_tiled_dense_scores_match_untiled_scores(shape, layers, monkeypatch):
    model, images, sizes = build_small_model(layers), torch.rand(1, 3, *shape), []
    expected = dense.compute_score_map(model, images)
    monkeypatch.setattr(dense, "MAX_BATCH_PIXELS", 800)
    model.normalize.register_forward_hook(lambda _, inputs, output: sizes.append(max(output.shape)))
    torch.testing.assert_close(
        dense.compute_score_map(model, images), expected, atol=1e-4, rtol=1e-4
    )
    assert max(sizes) < 100


def test_accumulated_metrics_match_torchmetrics():
    torch.manual_seed(0)
    logits = torch.randn(101, 12)
    labels = torch.randint(12, (101,))
    accumulator = PredictionAccumulator()
    for indices in torch.randperm(101).split(32):
        accumulator.update(
            build_result_columns(logits[indices], labels[indices], None, None), indices
        )
    metrics = EvaluationResult.from_rows(*accumulator.pop_rows(), 12).compute_metrics()
    expected = [multiclass_accuracy(logits, labels, 12, "micro", top_k=k).item() for k in (1, 5)]
    expected += [torch.nn.functional.cross_entropy(logits, labels).item(), 101]
    assert [metrics[key] for key in ("top1", "top5", "loss", "count")] == pytest.approx(expected)
    assert compute_confidence_interval(0.8, 100) == pytest.approx([0.7112, 0.8666], abs=1e-4)


def test_paper_metrics_exist_only_for_the_papers_architectures():
    vgg16, vgg19, vgg16_bn = (
        vgg_lab.build_model(name, 2, 32, width=0.01).architecture
        for name in ("vgg16", "vgg19", "vgg16_bn")
    )
    vgg16, vgg19, vgg16_bn = (
        type(architecture)(**vars(architecture) | {"width": 1.0})
        for architecture in (vgg16, vgg19, vgg16_bn)
    )
    assert get_paper_metrics([vgg16], "dense", [256]) == {"top1": 0.73, "top5": 0.912}
    assert get_paper_metrics([vgg19, vgg16], "both", [256, 384, 512]) == {
        "top1": 0.763,
        "top5": 0.932,
    }
    assert get_paper_metrics([vgg16_bn], "dense", [256]) is None


def test_evaluate_reproduces_a_runs_metrics_from_only_its_checkpoint(digits_run):
    shutil.copy(digits_run / "checkpoints/best.ckpt", "epoch=9-step=100.ckpt")
    metrics = run_job("evaluate", "a", "weights=epoch=9-step=100.ckpt", FP32)["test"]
    expected = read_result(digits_run)["test"]
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-5)
    assert metrics["top1_ci95"][0] < metrics["top1"] < metrics["top1_ci95"][1]
    rows = read_csv_rows("a/predictions.csv")
    assert np.mean([row["label"] == row["true_label"] for row in rows]) == metrics["top1"]
    assert sum(
        int(row[row["true \\ predicted"]]) for row in read_csv_rows("a/confusion.csv")
    ) == round(metrics["top1"] * 359)
    assert len(read_csv_rows("a/per_class.csv")) == 10
    assert run_job("evaluate", "b", f"weights={digits_run}", "split=train")["test"]["count"] == 1295


def test_evaluate_excludes_training_images(image_run, image_directory):
    shutil.copytree(image_directory, "moved")
    write_image_dataset("new", 5, {"red": COLORS["red"]}, seed=1)
    for root, split, count in (("moved", "val", 6), ("new", "all", 5)):
        result = run_job("evaluate", f"on_{root}", f"weights={image_run}", f"data.root={root}")
        assert result["split"] == split
        assert result["test"]["count"] == count
        assert result["test"]["top1"] == 1
    Path("new/red/3.png").write_bytes(Path("new/red/3.png").read_bytes()[:200])
    assert "3.png" in run_failing_command("evaluate", f"weights={image_run}", "data.root=new")


def test_predict_continues_after_an_unreadable_file_and_escapes_csv_formulas():
    model = build_small_model()
    model.class_names = ["=1+1", 'a,"b"', "$x^{"]
    Path("été 1").mkdir()
    generate_image(0).save("été 1/a.PNG")
    generate_image(1).save("=b.png")
    Path("été 1/bad.jpg").write_text("invalid")
    arguments = [
        f"weights={save_model(model, 'model.ckpt')}",
        "images=[été 1,*.png]",
        FP32,
        "hydra.run.dir=a",
    ]
    command = Command("predict", *arguments).wait()
    assert (
        command.exit_code == 1 and "bad.jpg" in command.output and "Traceback" not in command.output
    )
    first_row, second_row = read_csv_rows("a/predictions.csv")
    assert list(first_row)[:3] == ["path", "label", "probability"]
    assert (first_row["path"], second_row["path"]) == ("été 1/a.PNG", "'=b.png")
    assert {first_row[key] for key in ("label", "label_2", "label_3")} == {"'=1+1", 'a,"b"', "$x^{"}
    assert float(first_row["probability"]) == pytest.approx(
        predict_probabilities([model], generate_image(0), "center").max().item(), abs=1e-5
    )
    assert Image.open("a/predictions.png").width > 300
