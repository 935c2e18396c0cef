from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from torchvision.ops import box_iou

from tests.support import (
    Command,
    assert_same_weights,
    build_small_model,
    generate_image,
    inject_fault,
    make_fault_env,
    read_csv_rows,
    read_result,
    run_command,
    run_job,
    save_model,
    write_annotation,
    write_voc_dataset,
)
from vgg_lab.data.split import Boxes
from vgg_lab.data.splits.dataset_splits import DataSplits
from vgg_lab.evaluation.result import EvaluationResult
from vgg_lab.models.localization import LocalizationModel
from vgg_lab.models.preprocessing import Preprocessing
from vgg_lab.models.spec import Architecture
from vgg_lab.tasks.box_metrics import compute_box_metrics, merge_greedily
from vgg_lab.utils.errors import UserError

FP32 = "trainer.precision=32-true"


@pytest.fixture(scope="module")
def localization_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("boxes")
    boxes = write_voc_dataset(root / "voc", count=100)
    overrides = [
        "experiment=localize",
        f"weights={save_model(build_small_model(), root / 'model.ckpt')}",
        f"data.root={root}/voc",
    ]
    overrides += ["optimizer.lr=0.001", "data.batch_size=16", "trainer=cpu", FP32]
    run_job("train", root / "run", *overrides, "trainer.max_epochs=30")
    return root, boxes, overrides


def test_localization_converges_and_evaluate_matches_validation(localization_run):
    root, *_ = localization_run
    training_metrics = read_result(root / "run")["val"]
    assert training_metrics["localization_error"] <= 0.1 and training_metrics["mean_iou"] > 0.65
    metrics = run_job("evaluate", "a", f"weights={root}/run", FP32)["test"]
    for key, expected in training_metrics.items():
        assert metrics[key] == pytest.approx(expected, abs=1e-4), key
    assert (
        run_job("evaluate", "b", f"weights={root}/run", "protocol=dense")["test"]["mean_iou"] > 0.5
    )


def test_run_and_export_predict_boxes_in_original_pixel_coordinates(localization_run):
    root, boxes, _ = localization_run
    run_job("export", "e", f"weights={root}/run")
    predicted_boxes = []
    for name, weights in (("a", root / "run"), ("b", "e/model.onnx")):
        run_job("predict", name, f"weights={weights}", f"images={root}/voc/JPEGImages", FP32)
        rows = read_csv_rows(f"{name}/predictions.csv")
        predicted_boxes.append(
            torch.tensor(
                [
                    [float(row[column]) for column in ("left", "top", "right", "bottom")]
                    for row in rows
                ]
            )
        )
    true_boxes = torch.tensor([boxes[Path(row["path"]).name] for row in rows])
    assert box_iou(predicted_boxes[0], true_boxes).diagonal().mean() > 0.65
    torch.testing.assert_close(*predicted_boxes, atol=0.11, rtol=0)


def test_class_agnostic_unfrozen_run_resumes_on_two_ranks(localization_run):
    overrides = [
        *localization_run[2],
        "localization.per_class=false",
        "freeze=null",
        "trainer.devices=2",
        "trainer.max_epochs=2",
    ]
    run_job("train", "uninterrupted", *overrides)
    assert (
        Command(
            "train",
            *overrides,
            *inject_fault("SIGTERM", 7),
            "hydra.run.dir=a",
            env=make_fault_env("a"),
        )
        .wait()
        .exit_code
        == 143
    )
    run_command("train", "resume=a")
    assert_same_weights("uninterrupted", "a")


@pytest.mark.parametrize("size", [3, 4])
def test_voting_head_offsets_boxes_to_the_highest_weighted_cell(size):
    model = LocalizationModel(
        Architecture([1], hidden=[]), Preprocessing(size, size), ["a", "b"], True
    )
    head = model.layers["fc8"].requires_grad_(False)
    feature_maps = torch.zeros(1, 1, size, size)
    head.bias.zero_()
    head.weight.zero_().view(-1, size, size)[-1, size // 2, size // 2] = 1
    feature_maps[0, 0, 0, 2] = 1
    box = [(2 - size // 2) / size, -(size // 2) / size, 0, 0]
    assert head(feature_maps.flatten(1))[0].tolist() == pytest.approx([0, 0, *box, *box], abs=1e-6)


def test_correct_localization_needs_the_class_and_one_of_its_boxes():
    left, right = [0, 0, 0.4, 1], [0.6, 0, 1, 1]
    true_boxes = Boxes(
        np.array([0, 0, 1, 1, 2]),
        np.array([0, 0, 0, 1, 0]),
        np.array([left, right, left, right, [0, 0, 1, 1]]),
    )
    top_classes, boxes = np.zeros((3, 1), dtype=int), np.array([right, right, [0, 0, 0.5, 1]])
    result = EvaluationResult(
        np.arange(3), top_classes[:, 0], np.zeros(3), top_classes, top_classes, boxes
    )
    assert compute_box_metrics(result, true_boxes) == pytest.approx(
        {"localization_error": 2 / 3, "mean_iou": 0.5}
    )


@given(strategies.integers(1, 30))
def test_merging_preserves_the_total_score_and_the_image_bounds(count):
    torch.manual_seed(count)
    boxes, scores = torch.rand(count, 2, 2).sort(1).values.flatten(1), torch.rand(count)
    merged, totals = merge_greedily(boxes, scores)
    assert (
        totals.sum().item() == pytest.approx(scores.sum().item(), rel=1e-5)
        and totals[0] == totals.max()
    )
    assert merged.min() >= 0 and merged.max() <= 1.00001 and (merged[:, 2:] >= merged[:, :2]).all()


def test_overlapping_boxes_outrank_a_single_higher_scoring_box():
    boxes = torch.tensor([[0, 0, 10, 10], [2, 0, 12, 10], [50, 50, 60, 60.0]])
    assert merge_greedily(boxes, torch.tensor([0.5, 0.5, 0.9]))[0][0].tolist() == [1, 0, 11, 10]


def test_invalid_boxes_are_clipped_or_dropped_and_reported(tmp_path):
    write_voc_dataset(tmp_path, count=8)
    valid_object = ("a", (16, 12, 32, 24))
    for index, objects in enumerate(
        [
            [],
            [("a", (5, 5, 5, 5)), valid_object],
            [("a", (32, 24, 99, 48))],
            [("a", (1, 1, "x", 9)), valid_object],
            [("a", (1, 1, "nan", 9)), valid_object],
        ]
    ):
        write_annotation(tmp_path / f"Annotations/{index}.xml", objects)
    write_annotation(tmp_path / "Annotations/5.xml", [valid_object], (48, 64))
    boxes = DataSplits("boxes", tmp_path, 0).get_original("train").boxes
    valid_corners = [0.25, 0.25, 0.5, 0.5]
    assert boxes.corners[:4].tolist() == [
        valid_corners,
        [0.5, 0.5, 1, 1],
        valid_corners,
        valid_corners,
    ]
    assert len(boxes.corners) == 6 and [
        Path(file).stem for file, _ in boxes.annotation_errors
    ] == list("012345")
    (tmp_path / "Annotations/1.xml").write_text("<annotation><object>")
    with pytest.raises(UserError, match=r"1\.xml"):
        DataSplits("boxes", tmp_path, 0).get_split("train")


def test_imagenet_boxes_are_relative_to_the_annotated_size():
    Path("x/ILSVRC/Data/CLS-LOC/val").mkdir(parents=True)
    generate_image(0, (40, 20)).save("x/ILSVRC/Data/CLS-LOC/val/a.JPEG")
    write_annotation(
        Path("x/ILSVRC/Annotations/CLS-LOC/val/a.xml"), [("n01440764", (20, 10, 40, 40))], (80, 40)
    )
    split = DataSplits("boxes", "x", 0).get_split("val")
    assert split.class_names == ["tench"] and split.boxes.corners.tolist() == [[0.25, 0.25, 0.5, 1]]
