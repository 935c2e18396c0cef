"""Inputs that are not samples or classes: masks, unlabeled images and continuous values."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.data.layout_support import load_labels, load_splits, write_files, write_lines
from tests.support import generate_image
from vgg_lab.utils.errors import UserError


def write_images(template, is_mask=False):
    for index in range(4):
        path = Path("x", template.format(index=index, label="ab"[index % 2]))
        path.parent.mkdir(parents=True, exist_ok=True)
        mask = Image.fromarray(np.uint8(np.tri(16, k=index)) * 255)
        (mask if is_mask else generate_image(index)).save(path)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{label}/{label} ({index}).png", "{label}/{label} ({index})_mask.png"),
        ("{label}/{index}.png", "{label}/{index}_mask_1.png"),
        ("{label}/ISIC_{index}.jpg", "{label}/ISIC_{index}_segmentation.png"),
        ("{label}/image_{index}.jpg", "{label}/mask_{index}.png"),
        ("{label}/{index}.jpg", "{label}/{index}.png"),
        ("{label}/images/{index}.png", "{label}/masks/{index}.png"),
        ("{label}/{index}.png", "ground_truth/{label}/{index}.png"),
        ("{label}/{index}.png", "{label} GT/{index}.png"),
    ],
)
def test_masks_are_excluded_and_counted(image, mask, caplog):
    write_images(image)
    expected = load_splits()["train"]
    write_images(mask, is_mask=True)
    split = load_splits()["train"]
    assert split.images.names.tolist() == expected.images.names.tolist()
    assert split.class_names == ["a", "b"] and split.labels.tolist() == [0, 0, 1, 1]
    assert "4 masks" in caplog.text


def test_ordinary_images_in_a_mask_directory_are_a_class():
    for template in ("mask/{index}.png", "no_mask/{index}.png", "with_mask/{index}_mask.png"):
        write_images(template)
    assert np.bincount(load_splits()["train"].labels).tolist() == [4, 4, 4]


@pytest.mark.parametrize("name", ["_unlabeled", "Unlabelled", "no_label", "unlabeled_images"])
def test_a_directory_of_unlabeled_images_is_not_a_class(name, caplog):
    write_files("cat/0.jpg", "unknown/1.jpg", f"{name}/2.jpg")
    assert load_labels() == {"train": {"0": "cat", "1": "unknown"}}
    assert f"1 images in {name} have no label" in caplog.text


def test_labeled_beside_unlabeled_and_label_beside_no_label():
    write_files("labeled/cat/0.jpg", "labeled/dog/1.jpg", "unlabeled/2.jpg")
    assert load_labels() == {"train": {"0": "cat", "1": "dog"}}
    write_files("label/0.jpg", "no_label/1.jpg", root="y")
    assert load_labels("y") == {"train": {"0": "label", "1": "no_label"}}


def test_the_unlabeled_column_of_roboflow_is_not_a_class():
    write_files("0.jpg", "1.jpg", "2.jpg")
    rows = ["0.jpg, 0, 1, 0", "1.jpg, 0, 0, 1", "2.jpg, 1, 0, 0"]
    write_lines("_classes.csv", ["filename, Unlabeled, cat, dog", *rows])
    assert load_labels() == {"train": {"0": "cat", "1": "dog"}}


def test_numeric_class_names_ignore_zero_padding():
    write_files("train/01/a.jpg", "train/02/b.jpg", "test/1/c.jpg", "test/2/d.jpg")
    assert load_labels()["test"] == {"c": "01", "d": "02"}
    write_files("train/1/e.jpg")
    with pytest.raises(UserError, match="01, 1 look like one class"):
        load_splits()


@pytest.mark.parametrize(
    ("column_name", "compute_value", "is_measurement"),
    [
        ("target", lambda index: f"{index * 1.7:.1f}", True),
        ("label", lambda index: f'"{index},5"', True),
        ("age", lambda index: 20 + index % 30, True),
        ("target", lambda index: index * 37, True),
        ("label", lambda index: index, False),
        ("class_id", lambda index: index % 25 * 7, False),
        ("grade", lambda index: index % 5 / 2, False),
    ],
)
def test_measurements_are_not_classes(column_name, compute_value, is_measurement):
    write_files(*(f"{index}.jpg" for index in range(60)))
    write_lines(
        "t.csv",
        [f"file,{column_name}", *(f"{index}.jpg,{compute_value(index)}" for index in range(60))],
    )
    if is_measurement and isinstance(compute_value(0), str):  # Fractions are unambiguous.
        assert load_splits()["train"].task == "regression"
    elif is_measurement:
        with pytest.raises(UserError, match=f"the column {column_name} holds measurements"):
            load_splits()
    else:
        assert len(load_splits()["train"]) == 60


def test_padded_numbers_match_a_models_classes():
    write_files("1/a.jpg", "2/b.jpg")
    split = load_splits()["train"].remap_labels(["00000", "00001", "00002"], "x")
    assert split.labels.tolist() == [1, 2]
