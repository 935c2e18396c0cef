"""Reading multilabel and regression targets."""

import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch

import vgg_lab
from tests.support import generate_image
from vgg_lab.utils.errors import UserError

TAGS = [["cat"], ["cat", "dog"], [], ["dog", "owl"], ["dog"], ["owl"]]
MULTI_HOT = [[float(name in tags) for name in ("cat", "dog", "owl")] for tags in TAGS]


@pytest.fixture(autouse=True)
def write_images(working_directory):
    for index in range(len(TAGS)):
        generate_image(index).save(f"{index}.png")


def read_split(root, split="train", **keys):
    data = vgg_lab.ImageDataModule("folder", root, **{"val_fraction": 0} | keys)
    return data.get_split(split)


def write_table(header, cells, name="labels.csv", delimiter=","):
    rows = [f"{index}.png{delimiter}{cell}" for index, cell in enumerate(cells)]
    Path(name).write_text("\r\n".join([header, *rows]), encoding="utf-8-sig")
    return name


@pytest.mark.parametrize(
    ("delimiter", "task"),
    [("|", None), ("; ", None), (", ", None), (" ", "multilabel"), ("|", "multilabel")],
)
def test_delimited_cells(delimiter, task):
    file = write_table("image,labels", [f'"{delimiter.join(tags)}"' for tags in TAGS])
    split = read_split(file, task=task)
    assert (split.task, split.class_names) == ("multilabel", ["cat", "dog", "owl"])
    assert split.targets.tolist() == MULTI_HOT


def test_tags_may_contain_spaces_beside_another_delimiter_or_in_long_format():
    file = write_table("image,labels", ["No Finding", "Mass|Nodule", "Mass"])
    assert read_split(file, task="multilabel").class_names == ["Mass", "No Finding", "Nodule"]
    Path(file).write_text("image,label\n0.png,hot dog\n0.png,red cup\n1.png,red cup")
    split = read_split(file, task="multilabel")
    assert (split.class_names, split.targets.tolist()) == (["hot dog", "red cup"], [[1, 1], [0, 1]])


@pytest.mark.parametrize("negative", ["0", "-1", "False"])
def test_flag_columns(negative):
    cells = [",".join("1" if flag else negative for flag in row) for row in MULTI_HOT]
    cells[0] = f"1,,{negative}"
    split = read_split(write_table("image,cat,dog,owl", cells), task="multilabel")
    np.testing.assert_equal(split.targets, [[1, np.nan, 0], *MULTI_HOT[1:]])


def test_lists_in_json_lines_parquet_and_arrays():
    records = [{"image": f"{index}.png", "labels": tags} for index, tags in enumerate(TAGS)]
    Path("labels.jsonl").write_text("\n".join(map(json.dumps, records)))
    images = [{"bytes": Path(record["image"]).read_bytes()} for record in records]
    indices = [np.flatnonzero(row).tolist() for row in MULTI_HOT]
    features = {"labels": {"feature": {"names": ["cat", "dog", "owl"]}}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    shard = pyarrow.table({"image": images, "labels": indices}, metadata=metadata)
    pyarrow.parquet.write_table(shard, "train.parquet")
    pixels = np.stack([generate_image(index) for index in range(len(TAGS))])
    np.savez("arrays.npz", x=pixels, y=np.uint8(MULTI_HOT), classes=["cat", "dog", "owl"])
    for root in ("labels.jsonl", "train.parquet", "arrays.npz"):
        split = read_split(root)
        assert (split.class_names, split.targets.tolist()) == (["cat", "dog", "owl"], MULTI_HOT)


def test_a_torch_dataset_with_vectors():
    dataset = torch.utils.data.TensorDataset(torch.rand(6, 3, 8, 8), torch.tensor(MULTI_HOT))
    data = vgg_lab.ImageDataModule("dataset", train=dataset, task="multilabel", val_fraction=0)
    assert data.get_split("train").targets.tolist() == MULTI_HOT


def test_measurements_with_decimal_commas_and_in_paths():
    file = write_table("image;kg", ["1,5", "2,25", "3", "-4,5", "5,1", "6,7"], delimiter=";")
    split = read_split(file)
    assert (split.task, split.class_names) == ("regression", ["kg"])
    assert split.targets[:, 0] == pytest.approx([1.5, 2.25, 3, -4.5, 5.1, 6.7])
    split = read_split(".", task="regression", label_pattern=r"(\d+)")
    assert split.targets[:, 0].tolist() == list(range(6))


@pytest.mark.parametrize(
    ("task", "header", "cells", "expected"),
    [
        ("regression", "image,kg", ["1.5", "heavy", "2"], "line 3: kg is 'heavy'"),
        ("regression", "image,kg", ["1.5", "2", "NaN"], "line 4: kg is 'NaN'"),
        ("regression", "image,kg", ["1.5", "", "2"], "line 3: kg is missing"),
        ("regression", "image,kg", ['"1,234"', "2"], "line 2: kg is '1,234'"),
        ("regression", "image,a,b", ["1,2", "3,4"], "data.label_column"),
        ("multilabel", "image,a,b", ["1,0", "1,maybe", "0,0"], "line 3: 'maybe'"),
        ("multilabel", "image,a,b", ["1,0", "1,-1"], "line 3: -1 is ambiguous"),
        ("multilabel", "image,tags", ["cat|dog", "Cat"], "looks like 'Cat' in labels.csv, line 3"),
        ("multilabel", "image,tags,split", ["a|b,train", "a|c,test"], "line 3: unknown tag 'c'"),
    ],
)
def test_invalid_targets_are_rejected_with_their_row(task, header, cells, expected):
    with pytest.raises(UserError, match=expected):
        read_split(write_table(header, cells), "test" if "split" in header else "train", task=task)


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_groups_stay_in_one_fold(task):
    for index in range(40):
        generate_image(index).save(f"{index}.png")
    cells = [f"{index % 2},{index % 3 % 2},p{index // 4}" for index in range(40)]
    file, keys = (
        write_table("image,a,b,patient_id", cells),
        {"label_column": ["a", "b"], "folds": 2},
    )
    data = [vgg_lab.ImageDataModule("folder", file, task=task, fold=n, **keys) for n in (0, 1)]
    first, second = ({*module.get_split("val").groups} for module in data)
    assert first.isdisjoint(second) and len(first | second) == 10


@pytest.mark.parametrize(
    "cells",
    [
        ["['a' 'b c']", "['a']", "[]"],
        ["\"('a', 'b c')\"", "\"('a',)\"", "()"],
        ["\"{'b c', 'a'}\"", "{'a'}", ""],
        ["a|b c", "a", "NA"],
    ],
)
def test_tags_as_pandas_and_r_save_them(cells):
    split = read_split(write_table("image,tags", cells), task="multilabel")
    assert (split.class_names, split.targets.tolist()) == (["a", "b c"], [[1, 1], [1, 0], [0, 0]])


def test_a_repeated_row_changes_nothing():
    Path("labels.csv").write_text("image,tags\n0.png,cat dog\n1.png,cat\n1.png,cat")
    assert read_split("labels.csv", task="multilabel").targets.tolist() == [[1, 1], [1, 0]]


def test_flag_columns_named_like_entities_or_left_empty_are_labels():
    file = write_table("image,car,person,Nodule", ["1,1,0", "0,1,1", "1,0,0"])
    assert read_split(file).class_names == ["car", "person", "Nodule"]
    file = write_table("image,x,y", ["1,", "0,"])
    split = read_split(file, task="multilabel", label_column=["x", "y"])
    np.testing.assert_equal(split.targets, [[1, np.nan], [0, np.nan]])


def test_directories_that_are_named_after_a_target_are_not_groups():
    for index in range(48):
        Path(f"ages/{20 + index % 12}").mkdir(parents=True, exist_ok=True)
        generate_image(index).save(f"ages/{20 + index % 12}/{index}.png")
    split = read_split("ages", task="regression")
    assert split.groups is None and set(split.targets[:, 0]) == set(range(20, 32))
