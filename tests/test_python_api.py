"""`model.predict` and `load_model(class_names=)`. test_notebook.py tests running commands."""

import lightning
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import vgg_lab
from tests.support import build_small_model, generate_image, read_csv_rows, run_job
from vgg_lab.evaluation.protocols import score_six_views
from vgg_lab.utils.errors import UserError


def test_predict_method_matches_the_predict_command(image_run, image_directory):
    run_job("predict", "out", f"weights={image_run}", f"images={image_directory}")
    predictions = vgg_lab.load_model(image_run).predict(image_directory)
    rows = read_csv_rows("out/predictions.csv")
    assert [
        (prediction.path, prediction.label, f"{prediction.probability:.6f}")
        for prediction in predictions
    ] == [(row["path"], row["label"], row["probability"]) for row in rows]


def test_all_image_input_types_give_the_same_prediction():
    model, upright, exif = build_small_model(), generate_image(3), Image.Exif()
    initial_state = {key: value.clone() for key, value in model.state_dict().items()}
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save("rotated.png", exif=exif)
    pixels = np.array(upright)
    inputs = ["rotated.png", Image.open("rotated.png"), upright, pixels, pixels / 255]
    inputs += [np.array(upright.convert("RGBA")), torch.from_numpy(pixels).permute(2, 0, 1)]
    assert len({tuple(model.predict(image).top) for image in inputs}) == 1
    assert model.predict(upright).top != model.predict(generate_image(4)).top
    assert [len(model.predict(batch)) for batch in (inputs, ".", pixels[None], [])] == [7, 1, 1, 0]
    torch.testing.assert_close(model.state_dict(), initial_state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("invalid_input", "message"),
    [
        ("missing.jpg", "missing.jpg"),
        (np.full((9, 9, 3), 200.0), r"floats in \[0, 1\]"),
        (3, "int"),
    ],
)
def test_predict_rejects_invalid_input_by_name(invalid_input, message):
    with pytest.raises(UserError, match=message):
        build_small_model().predict(invalid_input)


def test_six_views_match_airbench():
    model, images = build_small_model(), torch.rand(2, 3, 16, 16)
    padded = torch.nn.functional.pad(images, (1,) * 4, "reflect")
    views = images, padded[:, :, :16, :16], padded[:, :, 2:, 2:]
    center, first, second = ((model(view) + model(view.flip(3))) / 2 for view in views)
    torch.testing.assert_close(score_six_views(model, images), center / 2 + (first + second) / 4)


def test_class_names_reinitialize_the_last_layer(image_run):
    original = vgg_lab.load_model(image_run)
    reinitialized = vgg_lab.load_model(image_run, class_names=original.class_names)
    for key, value in reinitialized.state_dict().items():
        assert torch.equal(value, original.state_dict()[key]) != key.startswith("layers.fc8")
    assert reinitialized.temperature == 1 != original.temperature
    assert vgg_lab.load_model(image_run, class_names=["a", "b"])(
        torch.rand(1, 3, 16, 16)
    ).shape == (1, 2)
    for names in ("ab", ["a"], ["a", "b", "a"]):
        with pytest.raises(UserError, match="class_names"):
            vgg_lab.load_model(image_run, class_names=names)


@pytest.mark.filterwarnings("ignore")
def test_python_fine_tuning_validates_only_on_unseen_images(image_run, image_directory):
    data = vgg_lab.ImageDataModule("folder", image_directory, image_size=16, val_fraction=0.5)
    model = vgg_lab.load_model(image_run, class_names=data.class_names)
    module = vgg_lab.Classifier(model)
    lightning.Trainer(max_epochs=1, logger=False, accelerator="cpu").fit(module, datamodule=data)
    validated_paths = {
        data.get_split("val").images.get_path(index) for index in module.evaluation_result.indices
    }
    assert validated_paths == {
        row["path"] for row in read_csv_rows(image_run / "val_predictions.csv")
    }
