"""The multilabel and regression tasks, through the commands."""

import shutil
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics

import vgg_lab
from tests.support import (
    assert_same_weights,
    inject_fault,
    make_fault_env,
    read_csv_rows,
    read_result,
    run_command,
    run_failing_command,
    run_job,
)
from vgg_lab.evaluation.vector_result import VectorResult
from vgg_lab.tasks.registry import get_task

TAGS = ("blue", "green", "red")
BASE = (
    "data=folder data.image_size=[8,16] model.layers=[8,M,16] model.hidden=[] model.pool=avg "
    "data.num_workers=0 data.batch_size=16 trainer.max_epochs=6 trainer.precision=32-true"
).split()
TASKS = {
    "multilabel": ["data.label_column=tags", "task=multilabel"],
    "regression": ["data.label_column=[mass,depth]", "task=regression"],
}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Images whose bright channels are their tags, and whose channel means are their values."""
    directory, generator = tmp_path_factory.mktemp("vector"), np.random.default_rng(0)
    lines = ["image,tags,mass,depth,split"]
    for index in range(150):
        is_bright = generator.random(3) < 0.4
        color = generator.uniform(30, 80, 3) + 120 * is_bright
        noise = generator.integers(-25, 25, (10, 22, 3))
        Image.fromarray(np.uint8(color + noise)).save(directory / f"{index}.png")
        tags = "|".join(np.array(TAGS)[is_bright[::-1]])
        split = "train" if index < 120 else "test"
        lines.append(f"{index}.png,{tags},{5000 + 20 * color[0]:.1f},{color[1] * 1e-5:.8f},{split}")
    (directory / "labels.csv").write_text("\n".join(lines))
    return directory / "labels.csv"


@pytest.fixture(scope="module", params=TASKS)
def trained(request, table):
    directory = table.parent.parent / request.param
    run_job("train", directory, *BASE, f"data.root={table}", *TASKS[request.param])
    return directory


def get_headline(scores):
    return scores.get("map", scores.get("r2"))


def read_outputs(file, task):
    titles = [f"probability_{tag}" for tag in TAGS] if task == "multilabel" else ["mass", "depth"]
    rows = read_csv_rows(file)
    return {Path(row["path"]).name: [float(row[title]) for title in titles] for row in rows}


def test_training_evaluation_and_prediction_agree(trained, table):
    result, task = read_result(trained), trained.name
    assert result["task"] == task and get_headline(result["test"]) > 0.9
    figure = "test_roc_pr.png" if task == "multilabel" else "test_scatter.png"
    assert (trained / figure).exists() and (trained / "test_mistakes.png").exists()
    evaluation = run_job("evaluate", "evaluation", f"weights={trained}", "trainer.precision=32")
    for name in vgg_lab.Classifier(vgg_lab.load_model(trained)).task.metric_names:
        assert evaluation["test"][name] == pytest.approx(result["test"][name], rel=1e-3)
    images = f"images={table.parent}/14?.png"
    run_job("predict", "predictions", f"weights={trained}", images, "trainer.precision=32")
    expected = read_outputs(trained / "test_predictions.csv", task)
    for name, values in read_outputs("predictions/predictions.csv", task).items():
        assert values == pytest.approx(expected[name], rel=1e-3)
    run_job("explain", "explanation", f"weights={trained}", f"images={table.parent}/1.png")
    assert get_task(vgg_lab.load_model(trained)).metric_names[0] in run_command("report", trained)


def test_an_int8_pipeline_gives_the_models_predictions(trained, table):
    import onnxruntime

    run_job("export", "export", f"weights={trained}", "int8=true", "pipeline=true")
    session, model = onnxruntime.InferenceSession("export/model.onnx"), vgg_lab.load_model(trained)
    image = Image.open(table.parent / "140.png").resize((77, 31))
    names = [output.name for output in session.get_outputs() if output.name != "unknown"]
    *labels, values = session.run(names, {"image": np.asarray(image)})
    expected = model.predict(image)
    assert [list(array) for array in labels] == ([expected.labels] if labels else [])
    assert values == pytest.approx(list(expected.values.values()), rel=0.05, abs=0.05 * len(labels))
    output = run_failing_command("predict", "weights=export/model.onnx", f"images={table.parent}")
    assert "pipeline=true" in output


def test_compression_keeps_the_task(trained, skip_figures):
    overrides = "speedup=1.5", "trainer.max_epochs=4", "data.num_workers=0", "data.batch_size=16"
    result = run_job("train", "small", "experiment=compress", f"weights={trained}", *overrides)
    assert result["task"] == trained.name and get_headline(result["test"]) > 0.8


def test_fine_tuning_learns_and_label_errors_are_ranked(trained, table, skip_figures):
    shutil.copytree(table.parent, "copy")
    lines = table.read_text().splitlines()
    name, tags, mass, *rest = lines[1].split(",")
    flipped_tags, flipped_mass = "|".join({*TAGS} - {*tags.split("|")}), 14600 - float(mass)
    lines[1] = ",".join([name, flipped_tags, str(flipped_mass), *rest])
    Path("copy/labels.csv").write_text("\n".join(lines))
    data = "data.root=copy/labels.csv", *TASKS[trained.name], "data.num_workers=0"
    run_job("check_data", "check", f"weights={trained}", *data)
    assert read_csv_rows("check/label_errors.csv")[0]["path"].endswith("/0.png")
    overrides = "experiment=finetune", f"weights={trained}", "data.batch_size=8"
    run_command("train", *overrides, *data, "hydra.run.dir=tuned")
    assert get_headline(read_result("tuned")["test"]) > 0.7


@pytest.mark.parametrize("task", TASKS)
def test_two_ranks_resume_exactly(task, table, skip_figures):
    overrides = [*BASE, f"data.root={table}", *TASKS[task], "trainer.max_epochs=2"]
    overrides += ["trainer.devices=2", "data.augment.mixup=0.4", *inject_fault("SIGTERM", 8)]
    run_job("train", "continuous", *overrides)
    run_failing_command("train", *overrides, "hydra.run.dir=cut", env=make_fault_env("cut"))
    run_command("train", "resume=cut")
    assert_same_weights("continuous", "cut")
    assert read_result("cut")["test"] == read_result("continuous")["test"]
    assert read_result("cut")["test"]["count"] == 30


@pytest.mark.parametrize(
    "override",
    ["balance_classes=true", "label_smoothing=0.1", "repeat_hard_images=true", "loss=focal"],
)
def test_keys_without_a_meaning_are_rejected(override, table):
    output = run_failing_command(
        "train", *BASE, f"data.root={table}", *TASKS["regression"], override
    )
    assert override.partition("=")[0] in output and "task=regression" in output


def test_multilabel_metrics_match_scikit_learn():
    generator = np.random.default_rng(0)
    targets = (generator.random((200, 4)) < [0.05, 0.3, 0.6, 0]).astype(float)
    logits = (generator.normal(size=(200, 4)) + 2 * targets - 1).round(1) * 40
    targets[generator.random((200, 4)) < 0.2] = np.nan
    task = get_task(vgg_lab.build_model([4], 4, 8, task="multilabel", hidden=[]))
    actual = task.compute_metrics(
        VectorResult(np.arange(200), np.zeros(200), targets, logits), None
    )
    pairs = [
        (y[~np.isnan(y)], x[~np.isnan(y)]) for x, y in zip(logits.T, targets.T[:3], strict=False)
    ]
    expected = np.mean([metrics.average_precision_score(*pair) for pair in pairs])
    assert actual["map"] == pytest.approx(expected, abs=1e-6)
    for name in ("precision", "recall", "f1"):
        expected = np.mean([getattr(metrics, f"{name}_score")(y, x >= 0) for y, x in pairs])
        assert actual[f"macro_{name}"] == pytest.approx(expected, abs=1e-6)


def test_regression_metrics_match_scikit_learn():
    generator = np.random.default_rng(0)
    targets = generator.normal(size=(50, 2)) * [1e-4, 300] + [0, 1e5]
    outputs = targets + generator.normal(size=(50, 2)) * [5e-5, 100]
    task = get_task(vgg_lab.build_model([4], 2, 8, task="regression", hidden=[]))
    actual = task.compute_metrics(VectorResult(np.arange(50), np.zeros(50), targets, outputs), None)
    assert actual["mae"] == pytest.approx(metrics.mean_absolute_error(targets, outputs))
    assert actual["rmse"] == pytest.approx(metrics.root_mean_squared_error(targets, outputs))
    assert actual["r2"] == pytest.approx(metrics.r2_score(targets, outputs))


@pytest.mark.parametrize("loss", [None, torch.nn.BCEWithLogitsLoss()])
def test_masked_labels_get_no_gradient(loss):
    model = vgg_lab.build_model([4], 2, 8, task="multilabel", hidden=[])
    logits = torch.zeros(2, 2, requires_grad=True)
    batch = vgg_lab.data.batch.Batch(logits, torch.tensor([[1, torch.nan], [0, 1]]), None)
    losses = vgg_lab.Classifier(model, loss=loss).losses(logits, batch)[1]
    losses.mean().backward()
    assert logits.grad.sign().tolist() == [[-1, 0], [1, -1]]


def test_a_regression_model_survives_the_torchvision_format():
    from vgg_lab.deploy.formats import write_torchvision

    model = vgg_lab.build_model([4, "M"], 2, (8, 12), task="regression", hidden=[8]).eval()
    model.output_scale, model.output_shift = torch.tensor([2, 0.1]), torch.tensor([50.0, -1])
    write_torchvision(model, Path("model.pth"))
    images = torch.rand(3, 3, 8, 12)
    torch.testing.assert_close(vgg_lab.load_model("model.pth")(images), model(images))


def test_a_dataloader_with_integer_multi_hot_targets_trains():
    images, targets = torch.rand(8, 3, 8, 8), torch.randint(2, (8, 3))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, targets), 4)
    module = vgg_lab.Classifier(vgg_lab.build_model([4], 3, 8, task="multilabel", hidden=[]))
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=1, accelerator="cpu", **options).fit(module, loader, loader)
    assert "val/map" in module.latest_metrics and "train/top1" not in module.latest_metrics
