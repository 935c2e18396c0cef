"""Published split lists. Each layout has the same twelve images and the same splits."""

import json

import numpy as np
import pytest
from scipy.io import savemat

from tests.data.layout_support import load_labels, load_splits, write_files, write_lines
from vgg_lab.utils.errors import UserError

LABELS = {f"i{index:02}": ("cat", "dog")[index % 2] for index in range(12)}
STEMS = list(LABELS)
TWO_SPLITS = {"train": STEMS[:8], "test": STEMS[8:]}
THREE_SPLITS = {"train": STEMS[:4], "val": STEMS[4:8], "test": STEMS[8:]}


def format_lines(template, stems):
    return [
        template.format(stem=stem, label=LABELS[stem], index=int(LABELS[stem] == "dog"))
        for stem in stems
    ]


def write_layout(image, lists, line, splits=TWO_SPLITS, header=()):
    write_files(*format_lines(image, STEMS))
    for file, stems in zip(lists, splits.values(), strict=True):
        write_lines(file, [*header, *format_lines(line, stems)])


def get_expected(splits=TWO_SPLITS, rename=str):
    return {name: {stem: rename(LABELS[stem]) for stem in stems} for name, stems in splits.items()}


@pytest.mark.parametrize(
    ("image", "lists", "line", "root"),
    [
        ("images/{label}/{stem}.jpg", "meta/train.txt meta/test.txt", "{label}/{stem}", "x"),
        ("images/{label}/{stem}.jpg", "meta/train.txt meta/test.txt", "{label}/{stem}", "x/images"),
        ("Images/{label}/{stem}.jpg", "TrainImages.txt TestImages.txt", "{label}/{stem}.jpg", "x"),
        ("{label}/{stem}.jpg", "train.txt test.txt", "{stem}.jpg", "x"),
        ("{label}/{stem}.jpg", "train.txt test.txt", ".\\{label}\\{stem}.jpg", "x"),
        ("{label}/{stem}.jpg", "train.csv test.csv", "{label}/{stem}.jpg", "x"),
        ("{label}/{stem}.jpg", "trainlist01.txt testlist01.txt", "{label}/{stem}.jpg {index}", "x"),
        ("pets/{label}/{stem}.jpg", "train.txt test.txt", "/a/pets/{label}/{stem}.jpg", "x/pets"),
        ("my photos/{label}/{stem}.jpg", "train.lst test.lst", "my photos/{label}/{stem}.jpg", "x"),
        ("jpg/{stem}.jpg", "splits/train.csv splits/test.csv", "{stem}.jpg,{label}", "x"),
        ("data/images/{stem}.jpg", "data/a_train.txt data/a_test.txt", "{stem} {label}", "x"),
        (
            "{label}/{stem}.jpg",
            "ImageSets/Main/trainval.txt ImageSets/Main/test.txt",
            "{stem}",
            "x",
        ),
    ],
)  # fmt: skip
def test_one_list_per_split(image, lists, line, root):
    write_layout(image, lists.split(), line)
    assert load_labels(root) == get_expected()


@pytest.mark.parametrize("root", ["x", "x/images", "x/train_test_split.txt"])
def test_cub_joins_flags_and_paths_on_the_image_id(root):
    paths = format_lines("{label}/{stem}.jpg", STEMS)
    write_files(*paths, root="x/images")
    write_lines("images.txt", [f"{image_id} {path}" for image_id, path in enumerate(paths, 1)])
    write_lines(
        "train_test_split.txt", [f"{image_id} {int(image_id <= 8)}" for image_id in range(1, 13)]
    )
    write_lines(
        "image_class_labels.txt", [f"{image_id} {2 - image_id % 2}" for image_id in range(1, 13)]
    )
    assert load_labels(root) == get_expected()
    assert list(load_splits("x/images", split_column="none")) == ["train"]


def test_food101_has_every_list_as_text_and_as_json():
    write_layout("images/{label}/{stem}.jpg", ["meta/train.txt", "meta/test.txt"], "{label}/{stem}")
    write_lines("meta/labels.txt", ["Cat", "Dog"])
    for name, stems in TWO_SPLITS.items():
        entries = format_lines("{label}/{stem}", stems)
        write_lines(f"meta/{name}.json", [json.dumps({"cat": entries[::2], "dog": entries[1::2]})])
    assert load_labels() == get_expected()


def test_dtd_uses_the_first_partition_unless_another_is_chosen(caplog):
    caplog.set_level("INFO")
    other_splits = dict(zip(THREE_SPLITS, reversed(THREE_SPLITS.values()), strict=True))
    for number, splits in ((1, THREE_SPLITS), (2, other_splits), (10, other_splits)):
        files = [f"labels/{name}{number}.txt" for name in splits]
        write_layout("images/{label}/{stem}.jpg", files, "{label}/{stem}.jpg", splits)
    assert load_labels() == get_expected(THREE_SPLITS) and "partition 1 of 3" in caplog.text
    assert load_labels("x/labels/train2.txt") == get_expected(other_splits)


def test_oxford_pets_take_class_names_from_file_names():
    names = [f"{LABELS[stem]}_{index}" for index, stem in enumerate(STEMS)]
    write_files(*(f"images/{name}.jpg" for name in names))
    write_files(*(f"annotations/trimaps/{name}.png" for name in names))
    lines = [f"{name} {index % 2 + 1} 1 1" for index, name in enumerate(names)]
    write_lines("annotations/trainval.txt", lines[:8])
    write_lines("annotations/test.txt", lines[8:])
    write_lines("annotations/list.txt", ["#Image CLASS-ID SPECIES BREED ID", *lines])
    for root in ("x", "x/images"):
        labels = load_labels(root)
        assert labels["test"] == {name: name[:3] for name in names[8:]}
        assert labels["train"] == {name: name[:3] for name in names[:8]}


def test_stanford_dogs_lists_are_matlab_cell_arrays():
    write_files(*format_lines("Images/{label}/{stem}.jpg", STEMS), "Annotation/cat/i00")
    for name, stems in (TWO_SPLITS | {"file": STEMS}).items():
        paths = np.array(format_lines("{label}/{stem}.jpg", stems), object)[:, None]
        annotations = np.array(format_lines("{label}/{stem}", stems), object)[:, None]
        savemat(f"x/{name}_list.mat", {"annotation_list": annotations, "file_list": paths})
    assert load_labels() == get_expected()


def test_flowers102_has_indices_and_labels_in_matlab_vectors():
    write_files(*format_lines("jpg/{stem}.jpg", STEMS))
    indices = np.arange(1, 13)
    savemat("x/setid.mat", {"trnid": indices[:4], "valid": indices[4:8], "tstid": indices[8:]})
    with pytest.raises(UserError, match=r"split lists setid\.mat .* give no single label"):
        load_splits()
    savemat("x/imagelabels.mat", {"labels": 2 - indices % 2})
    assert load_labels() == get_expected(THREE_SPLITS, {"cat": "1", "dog": "2"}.get)


def test_aircraft_has_several_label_sets_and_one_must_be_chosen():
    splits = THREE_SPLITS | {"trainval": STEMS[:8]}
    for label_set, label in (
        ("", ""),
        ("_variant", " {label} 300"),
        ("_family", " Boeing {index}"),
    ):
        files = [f"data/images{label_set}_{name}.txt" for name in splits]
        write_layout("data/images/{stem}.jpg", files, "{stem}" + label, splits)
    with pytest.raises(UserError, match=r"one of: .*family_train.txt.*variant_train.txt"):
        load_splits()
    expected = get_expected(THREE_SPLITS, "{} 300".format)
    assert load_labels("x/data/images_variant_train.txt") == expected


@pytest.mark.parametrize("root", ["x", "x/SUN397"])
def test_sun397_classes_are_nested_below_an_alphabetical_index(root):
    classes = ["a/abbey", "a/arch/indoor", "a/arch/outdoor", "b/barn"]
    paths = [f"{classes[index % 4]}/{stem}.jpg" for index, stem in enumerate(STEMS)]
    write_files(*paths, root="x/SUN397")
    write_lines("Partitions/Training_01.txt", [f"/{path}" for path in paths[:4]])
    write_lines("Partitions/Testing_01.txt", [f"/{path}" for path in paths[4:8]])
    labels = load_labels(root)
    assert labels["test"] == dict(zip(STEMS[4:8], [name[2:] for name in classes], strict=True))
    assert list(labels["train"]) == STEMS[:4]


@pytest.mark.parametrize("root", ["x", "x/Data_Entry.csv"])
def test_nih_lists_divide_a_label_table_and_keep_its_groups(root):
    write_layout(
        "images_00{index}/images/{stem}.png", ["train_val_list.txt", "test_list.txt"], "{stem}.png"
    )
    rows = [f"{stem}.png,{LABELS[stem]},{index // 4}" for index, stem in enumerate(STEMS)]
    write_lines("Data_Entry.csv", ["Image Index,Finding,Patient ID", *rows])
    assert load_labels(root, label_column="Finding") == get_expected()
    assert set(load_splits(root, label_column="Finding")["test"].groups) == {b"2"}


@pytest.mark.parametrize(
    ("file", "header", "values"),
    [
        ("split.csv", ["file,split"], "train val test"),
        ("info.csv", ["file,subset"], "Training Validation Testing"),
        ("list_eval_partition.txt", [], "0 1 2"),
        ("list_eval_partition.csv", ["image_id,partition"], "0 1 2"),
    ],
)
def test_one_file_assigns_every_split(file, header, values):
    write_files(*format_lines("{label}/{stem}.jpg", STEMS))
    rows = [f"{stem}.jpg,{values.split()[index // 4]}" for index, stem in enumerate(STEMS)]
    write_lines(file, [*header, *rows])
    assert load_labels() == get_expected(THREE_SPLITS)


def test_a_column_of_remarks_does_not_replace_class_directories():
    files = ["splits/train.csv", "splits/test.csv"]
    write_layout("{label}/{stem}.jpg", files, "{stem}.jpg,checked", header=["file,remark"])
    assert load_labels() == get_expected()
    rows = [f"{stem}.jpg,{name},checked" for name, stems in TWO_SPLITS.items() for stem in stems]
    write_lines("split.csv", ["file,split,remark", *rows])
    with pytest.raises(UserError, match="give different labels"):
        load_splits()
    assert load_labels(label_pattern="(.*?)/") == get_expected()


def test_json_object_of_splits():
    write_files(*format_lines("jpg/{stem}.jpg", STEMS))
    document = {
        name: [[f"{stem}.jpg", 0, LABELS[stem]] for stem in stems]
        for name, stems in THREE_SPLITS.items()
    }
    write_lines("split_zhou.json", [json.dumps(document)])
    assert load_labels() == get_expected(THREE_SPLITS)


def test_a_test_list_without_a_train_list_leaves_the_rest_for_training():
    write_layout("{label}/{stem}.jpg", ["testing_list.txt"], "{stem}.jpg", {"test": STEMS[8:]})
    write_lines("training_log.txt", ["epoch 1: 0.5"])
    assert load_labels() == get_expected()


def test_an_unlabelled_test_list_beside_a_labelled_train_list():
    write_layout("{label}/{stem}.jpg", ["train.txt", "test.txt"], "{label}/{stem}.jpg")
    write_lines("train.txt", format_lines("{label}/{stem}.jpg {index}", STEMS[:8]))
    assert load_labels() == get_expected()


def test_a_val_list_divides_a_train_directory():
    write_files(*format_lines("test/{label}/{stem}.jpg", STEMS[8:]))
    write_files(*format_lines("train/{label}/{stem}.jpg", STEMS[:8]))
    write_lines("val.txt", format_lines("train/{label}/{stem}.jpg", STEMS[4:8]))
    assert load_labels() == get_expected(THREE_SPLITS)


def test_lists_divide_a_table_in_another_directory():
    write_layout("images/{stem}.jpg", ["splits/train.txt", "splits/test.txt"], "{stem}")
    write_lines("meta/labels.csv", format_lines("{stem}.jpg,{label}", STEMS))
    assert load_labels("x/meta/labels.csv", image_folder="../images") == get_expected()


def test_label_tables_are_not_parsed_as_split_lists():
    write_layout(
        "images/{stem}.jpg", ["csv/train.csv", "csv/test.csv"], "../images/{stem}.jpg,{label}"
    )
    assert load_labels("x/csv/train.csv") == {"train": get_expected()["train"]}
    assert load_labels() == get_expected()
    write_files(*format_lines("{stem}.jpg", STEMS), root="y")
    write_lines("test.csv", format_lines("{stem}.jpg,{label}", STEMS[8:]), root="y")
    assert load_labels("y") == {"train": get_expected()["test"]}


def test_predictions_and_sidecars_are_not_lists():
    write_files(
        *(
            f"{name}_{index}.{suffix}"
            for name in ("train", "test")
            for index in (1, 2)
            for suffix in ("jpg", "txt")
        )
    )
    write_lines("test_predictions.csv", ["file,label", "test_1.jpg,a"])
    assert list(load_splits(label_pattern=r"_(\d)")) == ["train"]


def test_lists_of_another_data_set_in_the_parent_are_not_used():
    write_layout("old/{label}/{stem}.jpg", ["train.txt", "test.txt"], "old/{label}/{stem}.jpg")
    write_files(*format_lines("new/{label}/{stem}.jpg", STEMS))
    assert load_labels("x/new") == {"train": LABELS}
    write_lines("cub_split_files/train_test_split.txt", ["1 0"])
    write_layout(
        "label_studio/{stem}.jpg", ["label_studio/t.csv"], "{stem}.jpg,{label}", {"": STEMS}
    )
    assert load_labels("x/label_studio/t.csv") == {"train": LABELS}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.txt": "i00", "test.txt": "i01\ni99"}, r"test\.txt names 1 images .* i99"),
        ({"train_ids.txt": "7", "test_ids.txt": "8"}, "test_ids.txt, x/train_ids.txt look like"),
        ({"train_idx.npy": "", "test_idx.npy": ""}, "test_idx.npy, x/train_idx.npy look like"),
        ({"split.txt": "i00 A\ni01 B"}, "'A', 'B' is not train, val or test"),
    ],
)
def test_unusable_lists_are_reported(files, message):
    write_files(*format_lines("{label}/{stem}.jpg", STEMS))
    for name, text in files.items():
        write_lines(name, [text])
    with pytest.raises(UserError, match=message):
        load_splits()
    assert load_labels(split_column="none") == {"train": LABELS}
