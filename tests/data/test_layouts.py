"""Common dataset layouts. Red images have the class cat, and blue images the class dog."""

import gzip
import hashlib
import itertools
import json
import pickle
import shutil
import struct
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image
from scipy.io import savemat
from torchvision import datasets

from tests.data.test_sources import encode_png
from tests.support import COLORS, TINY, generate_image, read_csv_rows, run_failing_command, run_job
from vgg_lab import ImageDataModule, load_model
from vgg_lab.data.datasets.wordnet import load_imagenet_classes
from vgg_lab.data.splits.dataset_splits import DataSplits
from vgg_lab.utils.errors import UserError

CLASS_NAMES = ("cat", "dog")
_SEEDS = itertools.count()


def create_pet_image(index):
    return generate_image(next(_SEEDS), (16, 16), COLORS[("red", "blue")[index % 2]])


def write_layout(layout):
    """Write four images per path template, and a header and four rows per table."""
    for entry, index in itertools.product(layout, range(4)):
        pattern, *lines = (entry,) if isinstance(entry, str) else entry
        label = index % 2
        fields = {
            "n": index,
            "pet": CLASS_NAMES[label],
            "i": label,
            "j": 1 - label,
            "holdout": index > 1,
        }
        (file := Path("x", pattern.format(**fields))).parent.mkdir(parents=True, exist_ok=True)
        if not lines:
            create_pet_image(index).save(file)
            continue
        header = "" if file.exists() or not lines[0] else f"{lines[0]}\n"
        with file.open("a") as stream:
            stream.write(header + "".join(line.format(**fields) + "\n" for line in lines[1:]))


def load_split_sizes(root="x", source="folder", **keys):
    """Return the size of each split, after checking each image's label against its color."""
    dataset = ImageDataModule(source, root, val_fraction=0, **keys).dataset
    for split in map(dataset.get_split, dataset.source_splits):
        assert split.class_names in (list(CLASS_NAMES), ["0", "1"])
        for index, label in enumerate(split.labels):
            red, _, blue = np.mean(split.images.read(index), axis=(0, 1))
            assert label == (blue > red)
    return {name: len(dataset.get_split(name)) for name in dataset.source_splits}


TRAIN_ONLY, TRAIN_TEST = {"train": 4}, {"train": 4, "test": 4}
ALL_SPLITS = TRAIN_TEST | {"val": 4}
CLASS_PATHS = [f"{split}/{{pet}}/{{n}}.jpg" for split in ("train", "valid", "test")]
FLAT_PATHS = [f"{split}/{{n}}.jpg" for split in ("train", "valid", "test")]
HAM10000 = [
    "part_1/a{n}.jpg",
    "part_2/b{n}.jpg",
    ("meta.csv", "lesion_id,image_id,dx,age", "L{n},a{n},{pet},4{n}", "M{n},b{n},{pet},5{n}"),
]
VALID_LAYOUTS = {
    "a split column by another name": (
        [*CLASS_PATHS, ("t.csv", "class id,filepaths,labels,data set",
         *(f"{{i}},{path},{{pet}},{path.split('/')[0]}" for path in CLASS_PATHS))],
        {"root": "x/t.csv"}, ALL_SPLITS),
    "Roboflow": (
        [*FLAT_PATHS, *((f"{split}/_classes.csv", "filename, cat, dog", "{n}.jpg, {j}, {i}")
                        for split in ("train", "valid", "test"))], {}, ALL_SPLITS),
    "Kaggle's dogs and cats": (["train/{pet}.{n}.jpg", "test1/{n}.jpg"], {}, TRAIN_ONLY),
    "ids without a suffix": (
        ["train/{n}.jpg", "test/{n}.jpg", ("labels.csv", "id,breed", "{n},{pet}")], {}, TRAIN_ONLY),
    "images in a sibling directory": (
        ["train/a{n}.jpg", ("t.csv", "image,label", "a{n}.jpg,{pet}")],
        {"root": "x/t.csv"}, TRAIN_ONLY),
    "Caffe's list": (
        ["a/{n}.jpg", ("l.txt", "", "a/{n}.jpg {i}")], {"root": "x/l.txt"}, TRAIN_ONLY),
    "Tiny-ImageNet": (
        ["train/{pet}/images/{n}.JPEG", "val/images/v{n}.JPEG", "test/images/t{n}.JPEG",
         ("val/val_annotations.txt", "", "v{n}.JPEG\t{pet}\t0\t4\t9\t9")],
        {}, TRAIN_ONLY | {"val": 4}),
    "WebDataset": (["{n}.jpg", ("{n}.cls", "", "{i}")], {}, TRAIN_ONLY),
    "the hub's imagefolder": (
        [*FLAT_PATHS[::2], *((f"{split}/metadata.jsonl", "",
                              '{{"file_name": "{n}.jpg", "label": "{pet}"}}')
                             for split in TRAIN_TEST)], {}, TRAIN_TEST),
    "a table that agrees with the directories": (
        ["{pet}/{n}.jpg", ("t.csv", "path,label", "{pet}/{n}.jpg,{pet}")], {}, TRAIN_ONLY),
    "a table that splits the directories": (
        ["{pet}/{n}.jpg", ("t.csv", "path,label,is_test", "{pet}/{n}.jpg,{pet},{holdout}")],
        {}, {"train": 2, "test": 2}),
    "a title and a row of units": (
        ["{n}.jpg", ("t.csv", "Pets,,\nfile,cat,dog\n-,-,-", "{n}.jpg,{j}e0,{i}.0")],
        {}, TRAIN_ONLY),
    "a pattern": (["s{n}-{pet}.jpg"], {"label_pattern": r"-(\w+)"}, TRAIN_ONLY),
    "a pattern beside another table": (
        ["{pet}/{n}.jpg", ("credits.csv", "file,by", "{n}.jpg,Ann")],
        {"label_pattern": "(.*?)/"}, TRAIN_ONLY),
    "Intel's scenes": (
        ["seg_train/seg_train/{pet}/{n}.jpg", "seg_test/seg_test/{pet}/{n}.jpg",
         "seg_pred/seg_pred/{n}.jpg"], {}, TRAIN_TEST),
    "GTSRB": (
        ["Train/{i}/{n}.png", "Test/{n}.png", "Meta/{n}.png",
         ("Train.csv", "Width,Roi.X1,ClassId,Path", "16,5,{i},Train/{i}/{n}.png"),
         ("Test.csv", "Width,Roi.X1,ClassId,Path", "16,5,{i},Test/{n}.png"),
         ("Meta.csv", "Path,ClassId,ShapeId", "Meta/{n}.png,{n},1")], {}, TRAIN_TEST),
    "HAM10000": (HAM10000, {"label_column": "dx"}, {"train": 8}),
    "Plant Pathology 2020": (
        ["images/Train_{n}.jpg", "images/Test_{n}.jpg", ("test.csv", "image_id", "Test_{n}"),
         ("train.csv", "image_id,cat,dog", "Train_{n},{j},{i}"),
         ("sample_submission.csv", "image_id,cat,dog", "Test_{n},0.5,0.5")], {}, TRAIN_ONLY),
    "Oxford's pets": (["images/{pet}_1{n}.jpg"], {}, TRAIN_ONLY),
    "Imagenette's noisy labels": (
        ["all/{n}.JPEG", ("t.csv", "path,noisy_labels_0,noisy_labels_5,is_valid",
                          "all/{n}.JPEG,{pet},cat,{holdout}")],
        {"label_column": "noisy_labels_0"}, {"train": 2, "val": 2}),
    "DeepWeeds": (
        ["images/{n}.jpg", ("labels/labels.csv", "Filename,Label,Species", "{n}.jpg,{i},{pet}")],
        {"root": "x/labels/labels.csv", "image_folder": "../images", "label_column": 3},
        TRAIN_ONLY),
    "a column that only looks like splits": (
        ["{n}.jpg", ("t.csv", "file,label,set", "{n}.jpg,{pet},A")],
        {"split_column": "none"}, TRAIN_ONLY),
}  # fmt: skip
INVALID_LAYOUTS = {
    "no class directories and no label table": FLAT_PATHS,
    "Cat, cat look like one class": ["{pet}/{n}.jpg", "Cat/{n}.jpg"],
    "splits inside its classes": ["{pet}/train/{n}.jpg", "{pet}/test/{n}.jpg"],
    "which are not classes": ["images/{n}.jpg", "masks/{n}.png"],
    "set data.label_pattern": ["IMG_{n}.jpg", "DSC_{n}.jpg"],
    "YOLO detection": ["train/images/{n}.jpg", ("train/labels/{n}.txt", "", "0 .5 .5 .4 .4")],
    "COCO detection": ["train/{n}.jpg", ("train/_annotations.coco.json", "[]")],
    "has boxes": ["{n}.jpg", ("t.csv", "filename,class,xmin", "{n}.jpg,{pet},3")],
    "'cat dog' combines the labels cat, dog": [
        "a{n}.jpg", "b{n}.jpg", ("t.csv", "image,labels", "a{n}.jpg,{pet}", "b{n}.jpg,cat dog")],
    "line 2: 'n/a' is not 0 or 1": [
        "{n}.jpg", ("t.csv", "image,cat,dog\n0.jpg,n/a,0", "{n}.jpg,{j},{i}")],
    "label_column to one of: lesion_id, dx, age": HAM10000,
    "data.split_column=none": ["{n}.jpg", ("t.csv", "file,label,set", "{n}.jpg,{pet},A")],
    "give different labels": ["{i}/{n}.jpg", ("fixed.csv", "file,label", "{n}.jpg,{j}")],
    "matches a/0.jpg, b/0.jpg": ["a/{n}.jpg", "b/{n}.jpg", ("t.csv", "id,label", "{n},{pet}")],
    "there is no file '9'": [
        *FLAT_PATHS, "test/9.jpg", ("t.csv", "id,label\n9,cat", "{n},{pet}")],
    "Its files are: 4 .nii. NIfTI files": [("{pet}/{n}.nii", "scan")],
}  # fmt: skip


@pytest.mark.parametrize("name", VALID_LAYOUTS)
def test_a_valid_layout_is_loaded(name):
    layout, keys, expected_sizes = VALID_LAYOUTS[name]
    write_layout(layout)
    assert load_split_sizes(**keys) == expected_sizes


@pytest.mark.parametrize("message", INVALID_LAYOUTS)
def test_an_invalid_layout_is_rejected_with_its_reason(message):
    write_layout(INVALID_LAYOUTS[message])
    with pytest.raises(UserError, match=message):
        load_split_sizes()


def test_skipped_files_and_unused_keys_are_reported(caplog):
    write_layout(["{pet}/{n}.jpg", ("empty/notes.txt", "nothing")])
    assert load_split_sizes() == TRAIN_ONLY
    assert "Skipping directories without images in x: empty" in caplog.text
    for key in ("label_column", "white_level"):
        with pytest.raises(UserError, match=f"{key}.* no effect"):
            load_split_sizes(**{key: 1})
    write_layout(["more/{n}.jpg", ("t.csv", "path,label", "more/{n}.jpg,{pet}")])
    assert load_split_sizes(label_column="label") == TRAIN_ONLY
    assert "4 images in x have no label" in caplog.text
    Path("x/bird").symlink_to("unmounted/bird")
    with pytest.raises(UserError, match="x/bird is a link to unmounted/bird"):
        load_split_sizes()


def test_a_file_listed_by_absolute_and_relative_path_is_in_one_split():
    absolute_rows = f"{Path.cwd()}/x/0.jpg,cat,test\n{Path.cwd()}/x/1.jpg,dog,test"
    write_layout(
        ["{n}.jpg", ("t.csv", f"path,label,split\n{absolute_rows}", "{n}.jpg,{pet},train")]
    )
    assert load_split_sizes() == {"train": 2, "test": 2}


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_an_archive_is_loaded_like_a_directory(archive_format):
    write_layout(CLASS_PATHS)
    file = Path(shutil.make_archive("pets", archive_format, ".", "x"))
    assert load_split_sizes(file) == ALL_SPLITS
    file.write_bytes(file.read_bytes()[:-3000])
    with pytest.raises(UserError, match="Cannot unpack"):
        load_split_sizes(file)


def write_shard(file, labels, names, column="label"):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    images = [
        {"bytes": encode_png(create_pet_image(index)), "path": None} for index in range(len(labels))
    ]
    schema_metadata = json.dumps({"info": {"features": {column: {"names": names}}}})
    table = pyarrow.table(
        {"photo": images, column: labels}, metadata={"huggingface": schema_metadata}
    )
    pyarrow.parquet.write_table(table, file)


def test_parquet_class_names_come_from_metadata_and_benchmarks_validate_them():
    for split, labels in {"train": [1, 0] * 2, "validation": [1, 0], "test": [-1]}.items():
        write_shard(f"x/data/{split}-00000-of-00001.parquet", labels, ["dog", "cat"], "kind")
    assert load_split_sizes() == {"train": 4, "val": 2}
    assert load_split_sizes("x/data/train-00000-of-00001.parquet") == TRAIN_ONLY
    for source in ("imagenet", "cifar10", "cifar100", "mnist"):
        with pytest.raises(UserError, match=f"does not have the classes of {source}"):
            DataSplits(source, "x", 0).get_split("train")
    write_shard("several.parquet", [[0, 1]], CLASS_NAMES)
    assert DataSplits("folder", "several.parquet", 0).get_split("train").task == "multilabel"


def test_npz_files_in_keras_medmnist_and_torch_conventions():
    train, test = (np.array([create_pet_image(index) for index in range(4)]) for _ in TRAIN_TEST)
    labels = np.arange(4) % 2
    np.savez("keras.npz", x_train=train, y_train=labels, x_test=test, y_test=np.eye(2)[labels])
    np.savez("med.npz", train_images=train, train_labels=labels[:, None])
    np.savez("torch.npz", X=train.transpose(0, 3, 1, 2) / 255, y=labels, classes=CLASS_NAMES)
    assert [load_split_sizes(f"{name}.npz") for name in ("keras", "med", "torch")] == [
        TRAIN_TEST,
        TRAIN_ONLY,
        TRAIN_ONLY,
    ]
    np.savez("centred.npz", X=train - 128.0, y=labels)
    with pytest.raises(UserError, match="from 0 to 255"):
        load_split_sizes("centred.npz")


def test_imagenet_v2_directory_names_are_class_indices():
    write_layout(["1/{n}.jpg", "100/{n}.jpg", "20/{n}.jpg"])
    classes = list(load_imagenet_classes().values())
    labels = DataSplits("imagenet", "x", 0).get_split("test").remap_labels(classes, "").labels
    assert labels[::4].tolist() == [1, 100, 20]
    with pytest.raises(UserError, match="use data=imagenet"):
        DataSplits("folder", "x", 0).get_split("train").remap_labels(classes, "")


@pytest.mark.parametrize("source", ["mnist", "fashion_mnist", "svhn", "cifar100"])
def test_a_benchmark_is_downloaded_through_torchvision(source, server, monkeypatch):
    pixels = np.array([create_pet_image(index).resize((32, 32)) for index in range(2)])
    labels = [7, 0]

    def serve_file(name, data):
        server.files[f"/{name}"] = data
        return hashlib.md5(data).hexdigest()

    if source == "svhn":
        savemat("a.mat", {"X": pixels.transpose(1, 2, 3, 0), "y": [[7], [10]]})
        entry = [f"{server.url}/a.mat", "a.mat", serve_file("a.mat", Path("a.mat").read_bytes())]
        monkeypatch.setattr(datasets.SVHN, "split_list", {"test": entry})
    elif source == "cifar100":
        batch = {"data": pixels.transpose(0, 3, 1, 2).reshape(2, -1), "fine_labels": labels}
        Path("a").write_bytes(data := pickle.dumps(batch | {"names": list("abcdefgh")}))
        with tarfile.open("a.tar.gz", "w:gz") as archive:
            archive.add("a", "cifar-100-python/a")
        entry = {"filename": "a", "md5": hashlib.md5(data).hexdigest()}
        for key, value in {
            "url": f"{server.url}/a.tar.gz",
            "tgz_md5": serve_file("a.tar.gz", Path("a.tar.gz").read_bytes()),
            "train_list": [],
            "test_list": [list(entry.values())],
            "meta": entry | {"key": "names"},
        }.items():
            monkeypatch.setattr(datasets.CIFAR100, key, value)
    else:
        pixels = pixels[..., :1].repeat(3, axis=-1)
        files = {
            "t10k-images-idx3-ubyte.gz": struct.pack(">4i", 2051, 2, 32, 32)
            + pixels[..., 0].tobytes(),
            "t10k-labels-idx1-ubyte.gz": struct.pack(">2i", 2049, 2) + bytes(labels),
        }
        for dataset_class in (datasets.MNIST, datasets.FashionMNIST):
            resources = [
                (name, serve_file(name, gzip.compress(files[name], mtime=0))) for name in files
            ]
            monkeypatch.setattr(dataset_class, "resources", resources)
            monkeypatch.setattr(dataset_class, "mirrors", [f"{server.url}/"])
        for name in files:
            Path(name).write_bytes(server.files[f"/{name}"])
        assert np.array_equal(DataSplits(source, ".", 0).get_split("test").images.pixels, pixels)
        assert not server.downloads
    split = DataSplits(source, None, 0).get_split("test")
    assert np.array_equal(split.images.pixels, pixels) and split.labels.tolist() == labels
    assert split.class_names[7] == {"fashion_mnist": "Sneaker", "cifar100": "h"}.get(source, "7")
    server.files = dict.fromkeys(server.files, b"damaged")
    with pytest.raises(UserError, match=f"There is no {source} in nowhere"):
        DataSplits(source, "nowhere", 0).get_split("test")


def test_check_data_summarizes_the_dataset_and_fails_on_problems():
    write_layout(["cat/{n}.jpg"])
    Image.new("RGB", (9, 9)).save("x/cat/black.png")
    assert "x: 5 images in 1 class" in run_failing_command(
        "check_data", "data.root=x", "hydra.run.dir=a"
    )
    assert [row["kind"] for row in read_csv_rows("a/problems.csv")] == ["blank", "one class"]


def test_the_white_level_is_per_dataset_and_stored_with_the_weights():
    """The class is the brightness. Per-image detection would rescale dim images as 10-bit."""
    for index, (name, peak) in itertools.product(range(10), [("dim", 1000), ("bright", 4000)]):
        Path("x", name).mkdir(parents=True, exist_ok=True)
        values = np.array(generate_image(next(_SEEDS)).convert("L")) / 200 * peak
        Image.fromarray(values.astype(np.uint16)).save(f"x/{name}/{index}.tif")
    run_job("train", "a", *TINY, "data=folder", "data.root=x", "trainer.max_epochs=20")
    assert load_model("a").preprocessing.white_level == 4095
    run_job("predict", "b", "weights=a", "images=x/dim")
    assert {row["label"] for row in read_csv_rows("b/predictions.csv")} == {"dim"}
    shutil.rmtree("x/bright")
    assert run_job("evaluate", "c", "weights=a", "split=all")["test"]["top1"] == 1
