import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import vgg_lab
from tests.support import (
    build_small_model,
    generate_image,
    read_csv_rows,
    read_result,
    run_failing_command,
    run_job,
    save_model,
    write_image_dataset,
)
from vgg_lab.commands import export
from vgg_lab.data.reading import read_image
from vgg_lab.data.transforms.resize import to_float_batch
from vgg_lab.deploy.formats import write_onnx
from vgg_lab.deploy.quantization import equalize_channels
from vgg_lab.evaluation.protocols import get_eval_transform
from vgg_lab.utils.errors import UserError

DOCS = Path(__file__).parents[2] / "docs"
FP32 = "trainer.precision=32-true"


@pytest.mark.parametrize("export_format", ["onnx", "pt2", "torchvision"])
def test_an_export_reproduces_the_logits_and_loads_as_weights(
    export_format, image_run, image_directory
):
    file = Path(
        "a", run_job("export", "a", f"weights={image_run}", f"format={export_format}")["file"]
    )
    model = vgg_lab.load_model(image_run)
    assert os.fsencode(image_directory) not in file.read_bytes()
    assert os.fsencode(Path(vgg_lab.__file__).parent) not in file.read_bytes()
    for batch_size in (1, 3):
        images = torch.rand(batch_size, 3, 16, 16)
        if export_format == "onnx":
            import onnxruntime

            (logits,) = onnxruntime.InferenceSession(file).run(None, {"images": images.numpy()})
        else:
            logits = (
                torch.export.load(file).module()
                if export_format == "pt2"
                else vgg_lab.load_model(file)
            )(images).detach()
        assert np.abs(np.asarray(logits) - model(images).detach().numpy()).max() < 1e-4
    if export_format == "onnx":
        onnx_model = onnx.load(file)
        assert "BatchNormalization" not in {node.op_type for node in onnx_model.graph.node}
        metadata = {entry.key: entry.value for entry in onnx_model.metadata_props}
        assert json.loads(metadata["class_names"]) == model.class_names
        assert metadata["resize"] == "16"
    arguments = [
        f"weights={file}",
        "data=folder",
        f"data.root={image_directory}",
        "data.val_fraction=0.2",
        "split=val",
        FP32,
    ]
    assert run_job("evaluate", "b", *arguments)["test"]["loss"] == pytest.approx(
        read_result(image_run)["val_selected"]["loss"], abs=1e-4
    )


def test_int8_is_small_agrees_and_predicts(image_directory):
    weights = save_model(build_small_model([32, "M", 64, "M"], hidden=[256]), "model.ckpt")
    assert "needs images=" in run_failing_command("export", f"weights={weights}", "int8=true")
    result = run_job("export", "a", f"weights={weights}", "int8=true", f"images={image_directory}")
    assert result["bytes"] < 0.3 * os.path.getsize(weights)
    assert result["comparison"]["count"] == 18 and result["comparison"]["agreement"] > 0.9
    run_job("predict", "b", "weights=a/model.onnx", f"images={image_directory}")
    assert len(read_csv_rows("b/predictions.csv")) == 36


def test_int8_is_also_verified_on_the_models_held_out_images(digits_run):
    Path("dark").mkdir()
    for index in range(40):  # near the dataset mean, so the calibrated ranges are too narrow
        pixels = np.random.default_rng(index).integers(77, 80, (8, 8), np.uint8)
        Image.fromarray(pixels).save(f"dark/{index}.png")
    arguments = [f"weights={digits_run}", "int8=true"]
    assert "own held-out images" in run_failing_command(
        "export", *arguments, "images=dark", "hydra.run.dir=a"
    )
    assert not list(Path("a").rglob("*.onnx"))
    held_out = run_job("export", "b", *arguments)["held_out"]
    assert held_out["count"] == read_result(digits_run)["val"]["count"]
    assert held_out["agreement"] > 0.9


def test_the_docs_snippet_agrees_with_predict():
    model = build_small_model()
    Path("shipped").mkdir()
    write_onnx(model, Path("shipped/model.onnx"))
    snippet = DOCS.joinpath("export.md").read_text().split("```python")[-1].split("```")[0]
    transparent = generate_image(0, (53, 31)).convert("RGBA")
    transparent.putalpha(
        generate_image(1, (53, 31)).convert("L").point(lambda value: 255 * (value > 128))
    )
    for image in (transparent, transparent.convert("LA"), generate_image(2, (30, 47))):
        image.save("photo.jpg", "PNG")
        exec(snippet, namespace := {})
        expected = model(
            to_float_batch(get_eval_transform(model)(read_image(Path("photo.jpg")))[None])
        )
        np.testing.assert_allclose(namespace["logits"], expected.detach(), atol=1e-4)


def test_channel_equalization_preserves_outputs():
    model, images = build_small_model(), torch.rand(4, 3, 16, 16)
    expected = model(images)
    equalized_model = equalize_channels(model, torch.randint(256, (8, 16, 16, 3)).byte())
    torch.testing.assert_close(equalized_model(images), expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(model(images), expected)


@pytest.mark.parametrize("error", [0.01, torch.nan])
def test_an_export_with_different_outputs_is_rejected(error):
    model = build_small_model()
    metrics = export.compare_models(
        model, lambda images: model(images) + error, torch.zeros(6, 16, 16, 3).byte()
    )
    with pytest.raises(UserError, match="not kept"):
        export._check_agreement(metrics, int8=False)


def test_features_match_the_requested_layers_in_path_order():
    model, root = build_small_model(), write_image_dataset("x", 100)
    arguments = [
        f"weights={save_model(model, 'model.ckpt')}",
        "images=x",
        "layers=[conv2_1,relu6]",
        FP32,
    ]
    run_job("features", "maps", *arguments, "pool=none")
    run_job("features", "pooled", *arguments)
    data = vgg_lab.ImageDataModule(
        "folder", root, image_size=16, resize_mode="crop", val_fraction=0, batch_size=300
    )
    expected = model.taps(
        next(iter(data.build_sequential_loader("train"))).images, ["conv2_1", "relu6"]
    )
    assert [row["path"] for row in read_csv_rows("maps/paths.csv")] == [
        data.get_split("train").images.get_path(index) for index in range(300)
    ]
    for name, values in expected.items():
        np.testing.assert_allclose(np.load(f"maps/{name}.npy"), values.detach(), atol=1e-4)
    np.testing.assert_allclose(
        np.load("pooled/conv2_1.npy"), np.load("maps/conv2_1.npy").mean((2, 3)), atol=1e-5
    )


def test_descriptors_are_normalized_and_train_an_svm(image_run, image_directory):
    arguments = [
        f"weights={image_run}",
        f"images={image_directory}",
        "descriptor=stack",
        "scales=[16,24]",
        "svm=true",
    ]
    assert run_job("features", "a", *arguments)["val"]["top1"] == 1
    descriptors = np.load("a/train/descriptor.npy")
    assert descriptors.shape == (30, 2 * 32)
    np.testing.assert_allclose(np.linalg.norm(descriptors, axis=1), 1, atol=1e-5)


def test_fine_tuning_keeps_the_backbone_and_uses_the_datasets_classes(digits_run, image_directory):
    arguments = [
        "experiment=finetune",
        f"weights={digits_run}",
        f"data.root={image_directory}",
        "trainer.max_epochs=3",
    ]
    run_job("train", "a", *arguments)
    run_job(
        "train", "inside_the_last_stage", *arguments, "freeze=conv2_1", "model.layers=[8,M,16,16]"
    )
    run_job(
        "train",
        "pooled",
        *arguments,
        "model.hidden=[]",
        "model.pool=avg",
        "trainer.devices=2",
        "trainer=cpu",
    )
    original, tuned, pooled = map(vgg_lab.load_model, (digits_run, "a", "pooled"))
    assert tuned.class_names == ["blue", "green", "red"]
    assert tuned.preprocessing.mean == original.preprocessing.mean
    assert tuned.architecture.pool == "multiscale" and not tuned.architecture.hidden
    for name in ("conv1_1", "bn2_1"):
        torch.testing.assert_close(
            tuned.layers[name].state_dict(), original.layers[name].state_dict(), atol=0, rtol=0
        )
    assert pooled.layers["fc8"].weight.shape == (3, 16)


def test_feature_trunk_reports_its_channels_and_strides():
    backbone = vgg_lab.feature_trunk(build_small_model(), ["relu1_1", "pool2"])
    feature_maps = backbone(torch.rand(1, 3, 40, 24))
    assert {name: tuple(feature_map.shape[1:]) for name, feature_map in feature_maps.items()} == {
        name: (backbone.channels[name], 40 // stride, 24 // stride)
        for name, stride in backbone.strides.items()
    }
    assert not any("fc" in key for key in backbone.state_dict())
