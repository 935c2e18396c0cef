"""Which images share a group: from a column, a pattern, or the paths themselves."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from tests.data.layout_support import load_splits, write_files, write_lines
from vgg_lab.utils.errors import UserError

# Twelve patients with two images each. Even patients are in class a.
ROWS = [(index, index // 2, "ab"[index // 2 % 2]) for index in range(24)]
PAIRS = {frozenset({str(2 * patient), str(2 * patient + 1)}) for patient in range(12)}


def get_partition(split):
    """Return the sets of file stems that share a group, or None without groups."""
    if split.groups is None:
        return None
    members = defaultdict(set)
    for index, group in enumerate(split.groups):
        members[group].add(Path(split.images.get_path(index)).stem)
    return {frozenset(stems) for group, stems in members.items() if group}


def write_table(columns, name="t.csv", image="images/{index}.jpg"):
    """Write the images and a table. `columns` maps each column name to a template or a function."""
    records = []
    for index, patient, label in ROWS:
        fields = {"index": index, "patient": patient, "label": label}
        write_files(image.format(**fields))
        records.append(
            {"file": f"{index}.jpg"}
            | {
                title: cell(index) if callable(cell) else cell.format(**fields)
                for title, cell in columns.items()
            }
        )
    write_files(name)
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), f"x/{name}")
    elif ".json" in name:
        write_lines(name, map(json.dumps, records if name.endswith("l") else [records]))
    else:
        write_lines(
            name, [",".join(map(str, row)) for row in [records[0], *map(dict.values, records)]]
        )


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.json", "t.parquet"])
@pytest.mark.parametrize("root_is_table", [False, True])
def test_id_column_is_used_and_logged(name, root_is_table, caplog):
    caplog.set_level("INFO")
    write_table({"label": "{label}", "patient_id": "P{patient}"}, name)
    assert get_partition(load_splits(f"x/{name}" if root_is_table else "x")["train"]) == PAIRS
    assert "Groups from the column patient_id: 12 IDs" in caplog.text


@pytest.mark.parametrize(
    "columns",
    [
        {"Patient ID": "{patient}", "Patient Age": lambda index: index // 8},
        {"PatientID": lambda index: f"{index // 2:03}" if index % 2 else f"{index // 2}.0"},
        {"lesion": "L{patient}", "class_id": lambda index: index // 2 % 2},
        {"subjectid": "{patient}", "annotator_id": lambda index: index % 3},
        {"herd_id": "{patient}"},
        {"study_id": "{index}", "product_code": "{patient}"},
        {"patient_id": "{patient}", "scanner_id": lambda index: index % 3},
        {"lesion_id": lambda index: index if index > 8 else index // 2, "patient_id": "{patient}"},
    ],
)
def test_the_entity_column_is_selected(columns):
    write_table({"label": "{label}"} | columns)
    assert get_partition(load_splits()["train"]) == PAIRS


@pytest.mark.parametrize(
    "columns",
    [
        {"id": "{index}"},
        {"subject": "{label}"},
        {"lesion": lambda index: index % 2},
        {"patient_id": lambda index: "unknown" if index % 2 else index},
    ],
)
def test_columns_that_form_no_groups(columns):
    write_table({"label": "{label}"} | columns)
    assert load_splits()["train"].groups is None


def test_ambiguous_columns_are_reported_and_group_column_selects_one():
    write_table(
        {"label": "{label}", "subject_id": "{patient}", "product_id": lambda index: index % 5}
    )
    with pytest.raises(UserError, match=r"subject_id \(12 values\), product_id \(5 values\)"):
        load_splits()
    for column in ("subject_id", 3):
        assert get_partition(load_splits(group_column=column)["train"]) == PAIRS
    assert load_splits(group_column="none")["train"].groups is None


def test_an_explicit_group_column_can_have_any_name_and_is_not_the_label():
    write_table({"dx": "{label}", "who": "{patient}"})
    split = load_splits(group_column="who")["train"]
    assert get_partition(split) == PAIRS and split.class_names == ["a", "b"]


@pytest.mark.parametrize(
    ("image", "name", "root"),
    [
        ("{label}/{index}.jpg", "metadata.csv", "x"),
        ("{label}/{index}.jpg", "meta/patients.json", "x"),
        ("images/{label}/{index}.jpg", "metadata.csv", "x"),
        ("images/{label}/{index}.jpg", "metadata.csv", "x/images"),
        ("train/{label}/{index}.jpg", "metadata.csv", "x"),
    ],
)
def test_metadata_beside_class_directories(image, name, root):
    write_table({"patient_id": "{patient}", "sex": lambda index: "fm"[index > 9]}, name, image)
    split = load_splits(root)["train"]
    assert get_partition(split) == PAIRS and split.class_names == ["a", "b"]


@pytest.mark.parametrize("root", ["x", "x/labels.csv"])
def test_metadata_beside_a_label_table(root):
    write_table({"label": "{label}"}, "labels.csv")
    write_table({"patient_id": "{patient}"}, "patients.csv")
    assert get_partition(load_splits(root)["train"]) == PAIRS


def test_a_diagnosis_column_must_agree_with_the_directories():
    write_table(
        {"patient_id": "{patient}", "dx": "{label}", "age": "4{index}"}, image="{label}/{index}.jpg"
    )
    assert get_partition(load_splits()["train"]) == PAIRS
    write_table(
        {"patient_id": "{patient}", "dx": lambda index: index % 3}, image="{label}/{index}.jpg"
    )
    with pytest.raises(UserError, match="label_column to one of"):
        load_splits()
    assert load_splits(label_column="dx")["train"].class_names == ["0", "1", "2"]


def test_metadata_of_more_images_than_exist():
    write_files(*(f"{label}/ISIC_{index}.jpg" for index, _, label in ROWS))
    rows = [f"L{index // 2},ISIC_{index},nv" for index in reversed(range(60))]
    write_lines("metadata.csv", ["lesion_id,image_id,dx", *rows])
    assert len(set(load_splits()["train"].groups)) == 12


def test_ids_are_comparable_across_tables():
    write_files(*(f"{index}.jpg" for index in range(6)))
    write_lines("train.csv", ["file,label,patient_id", *(f"{n}.jpg,{n % 2},{n}" for n in range(4))])
    write_lines("test.csv", ["file,label,PatientID", "4.jpg,0,003", "5.jpg,1,"])
    splits = load_splits()
    assert splits["train"].groups[3] == b"3" and splits["test"].groups.tolist() == [b"3", b""]


def test_parquet_shards_and_npz_arrays():
    _, patients, labels = map(list, zip(*ROWS, strict=True))
    images = [{"bytes": b"image", "path": f"{index}.jpg"} for index in range(24)]
    table = pyarrow.table({"image": images, "label": labels, "patient_id": patients})
    pyarrow.parquet.write_table(table, "train.parquet")
    assert get_partition(load_splits("train.parquet")["train"]) == PAIRS
    np.savez("a.npz", x=np.zeros((24, 4, 4), np.uint8), y=labels, patient_ids=patients)
    assert load_splits("a.npz")["train"].groups.astype(int).tolist() == patients
    with pytest.raises(UserError, match="group_pattern has no effect"):
        load_splits("a.npz", group_pattern="(.)")


@pytest.mark.parametrize(
    ("template", "group_count"),
    [
        (
            "{label}/{index_in_class:05}_{frame:05}.ppm",
            12,
        ),  # GTSRB numbers the tracks of each class
        ("{label}/{patient:08}_{frame:03}.png", 12),
        ("{label}/CNV-10{patient}-{frame}.jpeg", 12),
        ("{label}/{patient}_{laterality}.jpeg", 12),
        ("{label}/person{patient}_virus_{index}.jpeg", 12),
        ("{label}/P{patient:03}/{index}.png", 12),
        ("{label}/SOB/adenosis/14-{patient}AB/40X/{index}.png", 12),
        ("{label}/subject{index_in_class}/{index}.png", 6),  # a subject is in both classes
        ("{label}/p{patient}_jpg.rf.{index:032x}.jpg", 12),
        ("{label}/patient_{letter}/{index}.png", 12),
        ("{label}/{letter}/{index}.png", None),
        ("{label}/leaf_{index_in_class}{frame}.png", None),
        ("{label}/{index}.png", None),
        ("{label}/{label}_{index}.png", None),
        ("{label}/n0{class_index}_{index}.JPEG", None),
        ("{label}/IMG_2024010{index_in_class}_{index:06}.jpg", None),
        ("{label}/images/{index}.png", None),
        ("{label}/part_{index_in_class}/{index}.png", None),
    ],
)
def test_groups_in_paths(template, group_count):
    paths = {}
    for index, patient, label in ROWS:
        frame, index_in_class, class_index = index % 2, patient // 2, patient % 2
        laterality = ("left", "right")[frame]
        fields = {"index": index, "patient": patient, "label": label, "laterality": laterality}
        fields["letter"] = chr(ord("k") + patient)
        paths[
            template.format(
                frame=frame, index_in_class=index_in_class, class_index=class_index, **fields
            )
        ] = patient
    write_files(*paths)
    split = load_splits()["train"]
    if group_count is None:
        assert split.groups is None
        return
    patients = [paths[name.decode()] for name in split.images.names]
    assert len(set(split.groups)) == group_count
    assert len(set(zip(patients, split.groups, strict=True))) == 12
    assert load_splits(group_pattern="none")["train"].groups is None


def test_gtsrb_tracks_and_padded_class_directories():
    train = [
        f"{label:05}/{track:05}_{frame:05}.ppm"
        for label in range(3)
        for track in range(3)
        for frame in range(2)
    ]
    write_files(*train, root="x/Final_Training/Images")
    write_files(*(f"{index:05}.ppm" for index in range(9)), root="x/Final_Test/Images")
    rows = [f"{index:05}.ppm;32;{index % 3}" for index in range(9)]
    write_lines("Final_Test/Images/GT-final_test.csv", ["Filename;Width;ClassId", *rows])
    splits = load_splits()
    assert splits["train"].class_names == splits["test"].class_names == ["00000", "00001", "00002"]
    assert len(set(splits["train"].groups)) == 9 and set(splits["test"].groups) == {b""}


def test_group_pattern_is_applied_and_invalid_group_keys_are_rejected():
    write_files(*(f"{label}/{index}.by-{patient}x.jpg" for index, patient, label in ROWS))
    assert len(set(load_splits(group_pattern=r"by-(\d+)")["train"].groups)) == 12
    for keys, message in [
        ({"group_pattern": "(z)"}, "matches none"),
        ({"group_column": "patient"}, "not a column of any table"),
        ({"group_column": "patient", "group_pattern": "(a)"}, "Set one"),
        ({"source": "imagenet", "group_pattern": "(a)"}, "no effect on data=imagenet"),
        ({"source": "boxes", "group_column": "patient"}, "no effect on data=boxes"),
    ]:
        with pytest.raises(UserError, match=message):
            load_splits(**keys)


def test_patient_directories_above_the_classes_are_not_classes():
    write_files(
        *(
            f"{8863 + patient}/{index % 2}/{patient}_{index}.png"
            for patient in range(4)
            for index in range(4)
        )
    )
    with pytest.raises(UserError, match="look like IDs, with the classes 0, 1 inside"):
        load_splits()
    split = load_splits(label_pattern="/(.*)/")["train"]
    assert split.class_names == ["0", "1"] and len(set(split.groups)) == 4
