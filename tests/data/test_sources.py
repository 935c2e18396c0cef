import hashlib
import io
import os
import pickle
import shutil
import tarfile
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image
from scipy.io import savemat

import vgg_lab
from tests.support import (
    COLORS,
    generate_image,
    read_csv_rows,
    run_failing_command,
    run_job,
    write_image_dataset,
)
from vgg_lab.data import listing
from vgg_lab.data.datasets import cifar10
from vgg_lab.data.datasets.wordnet import load_imagenet_classes
from vgg_lab.data.splits.dataset_splits import DataSplits
from vgg_lab.utils.download import RemoteFile
from vgg_lab.utils.errors import UserError


def get_labels_by_filename(split):
    return {
        Path(split.images.get_path(index)).name: split.class_names[label]
        for index, label in enumerate(split.labels)
    }


def encode_png(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def write_parquet(file, column, images, labels, names):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    cells = [
        {"bytes": encode_png(image), "path": name}
        for image, name in zip(images, names, strict=True)
    ]
    pyarrow.parquet.write_table(pyarrow.table({column: cells, "label": labels}), file)


PIXELS = np.random.default_rng(0).integers(0, 256, (60, 32, 32, 3), dtype=np.uint8)


@pytest.fixture
def tarball():
    directory = Path("unpacked/cifar-10-batches-py")
    directory.mkdir(parents=True)
    for pixels, name in zip(
        np.split(PIXELS, 6),
        [*(f"data_batch_{index}" for index in range(1, 6)), "test_batch"],
        strict=True,
    ):
        batch = {b"data": pixels.transpose(0, 3, 1, 2).reshape(10, -1), b"labels": list(range(10))}
        (directory / name).write_bytes(pickle.dumps(batch, protocol=2))
    Path("packed").mkdir()
    with tarfile.open(f"packed/{cifar10.TARBALL}", "w:gz") as archive:
        archive.add(directory, directory.name)
    return Path("packed", cifar10.TARBALL)


@pytest.mark.parametrize("root", ["packed", "unpacked", "hub"])
def test_cifar_loads_from_every_layout(tarball, root):
    for split, pixels in (("train", PIXELS[:50]), ("test", PIXELS[50:])):
        labels = [index % 10 for index in range(len(pixels))]
        write_parquet(
            f"hub/plain_text/{split}-00000-of-00001.parquet",
            "img",
            map(Image.fromarray, pixels),
            labels,
            [None] * len(pixels),
        )
    dataset = DataSplits("cifar10", root, 0.2)
    assert np.array_equal(dataset.get_original("train").images.pixels, PIXELS[:50])
    assert np.array_equal(dataset.get_split("test").images.pixels, PIXELS[50:])
    assert sorted(dataset.get_split("val").labels) == list(range(10))
    assert not set(dataset.get_split("val").images.names) & set(
        dataset.get_split("train").images.names
    )


def test_cifar_downloads_once_from_the_first_source_that_works(tarball, server, monkeypatch):
    data = tarball.read_bytes()
    paths = [f"/{name}/{cifar10.TARBALL}" for name in ("gone", "cut", "wrong", "good")]
    server.files = {paths[1]: data, paths[2]: b"other", paths[3]: data}
    remotes = [
        RemoteFile(server.url + path, hashlib.md5(data).hexdigest(), "md5") for path in paths
    ]
    monkeypatch.setattr(cifar10, "REMOTES", remotes[:3])
    with pytest.raises(UserError, match=r"cifar-10-python.tar.gz .* in new"):
        DataSplits("cifar10", "new", 0)
    assert not [name for name in os.listdir("new") if "cifar" in name]
    monkeypatch.setattr(cifar10, "REMOTES", remotes)
    with ThreadPoolExecutor(2) as executor:
        assert list(
            executor.map(lambda _: len(DataSplits("cifar10", "new", 0).get_split("test")), "ab")
        ) == [10, 10]
    assert server.downloads.count(paths[3]) == 1


def test_a_truncated_or_malicious_cifar_archive_is_rejected(tarball):
    class MaliciousPayload:
        def __reduce__(self):
            return os.mkdir, ("called",)

    Path("unpacked/cifar-10-batches-py/test_batch").write_bytes(pickle.dumps(MaliciousPayload()))
    tarball.write_bytes(tarball.read_bytes()[:-5000])
    for root in ("packed", "unpacked"):
        with pytest.raises(UserError, match="not a complete CIFAR-10"):
            DataSplits("cifar10", root, 0).get_split("test")
    assert not Path("called").exists()


def test_hidden_and_non_image_files_are_ignored():
    before = DataSplits("folder", write_image_dataset("x"), 0).get_original("train")
    for name in (
        ".ipynb_checkpoints/a.png",
        "__MACOSX/red/a.png",
        "red/._0.png",
        "red/notes.txt",
        "empty/Thumbs.db",
    ):
        Path("x", name).parent.mkdir(parents=True, exist_ok=True)
        Path("x", name).write_bytes(b"junk")
    Path("x/red/loop").symlink_to("..")
    after = DataSplits("folder", "x", 0).get_original("train")
    assert after.compute_checksum() == before.compute_checksum()
    assert after.class_names == ["blue", "green", "red"]


def test_labels_match_by_name_and_an_unknown_class_is_reported():
    write_image_dataset("x/train", 2, COLORS | {"été": (1, 2, 3)})
    write_image_dataset(
        "x/Valid", 1, {"red": (0, 0, 0), unicodedata.normalize("NFD", "été"): (1, 2, 3)}
    )
    assert sorted(vgg_lab.ImageDataModule("folder", "x").get_split("val").labels) == [2, 3]
    write_image_dataset("x/Valid", 1, {"mauve": (0, 0, 0)})
    with pytest.raises(UserError, match="does not have: mauve"):
        vgg_lab.ImageDataModule("folder", "x").get_split("val")


def test_a_class_may_be_called_train():
    write_image_dataset("x", 2, {"train": (0, 0, 0), "bus": (9, 9, 9)})
    assert DataSplits("folder", "x", 0).get_split("train").class_names == ["bus", "train"]


def test_the_validation_split_is_stratified_and_independent_of_the_root():
    write_image_dataset("x", 20, {"a": (0, 0, 0)})
    write_image_dataset("x", 5, {"b": (0, 0, 0)})
    val = DataSplits("folder", "x", 0.2).get_split("val")
    assert np.bincount(val.labels).tolist() == [4, 1]
    assert np.array_equal(
        DataSplits("folder", shutil.move("x", "y"), 0.2).get_split("val").images.names,
        val.images.names,
    )


def test_no_training_image_moves_to_val_when_files_are_added():
    before = DataSplits("folder", write_image_dataset("x", 20, {"a": (0, 0, 0)}), 0.2)
    trained_on = set(before.get_split("train").images.names)
    for name in before.get_split("val").images.names[:3]:
        Path("x", os.fsdecode(name)).unlink()
    for index in range(9):
        generate_image(index).save(f"x/a/new{index}.png")
    after = DataSplits("folder", "x", 0.2, before.cutoffs)
    assert trained_on <= set(after.get_split("train").images.names) and len(after.get_split("val"))


def test_a_cached_listing_is_used_until_a_directory_changes(monkeypatch):
    root = write_image_dataset("x", 3)
    monkeypatch.setattr(listing, "MIN_CACHED_FILE_COUNT", 1)
    monkeypatch.setattr(listing.time, "time_ns", lambda: 2**63)
    assert len(listing.list_images(root).paths) == 9
    with monkeypatch.context() as patch:
        patch.setattr(listing, "_walk", None)
        assert len(listing.list_images(root).paths) == 9
    Path("x/red/0.png").rename("x/red/new.PNG")
    os.utime("x/red", ns=(2**62, 2**62))
    assert b"red/new.PNG" in listing.list_images(root).paths


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nred/0.png,rosé\nblue/1.png,b\n",
        "\ufeffFile;Class\r\nred\\0.png;rosé\r\n;\r\nblue\\1.png;b\r\n",
        'My photos\n\nid,"label",file\n1, rosé ,"red/0.png"\n2,b,./blue/1.png',
        "red/0.png\trosé\nblue/1.png\tb\n",
    ],
)
def test_spreadsheet_csv_dialects_are_parsed(text):
    (write_image_dataset("x", 2) / "labels.csv").write_bytes(text.encode())
    assert get_labels_by_filename(DataSplits("folder", "x/labels.csv", 0).get_split("train")) == {
        "0.png": "rosé",
        "1.png": "b",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"red/0.png,a\nred/9.png,b", "line 2: there is no file"),
        (b"red/0.png,a\nred/1.png,", "line 2: red/1.png has no label"),
        (b"red/0.png,a\nred/0.png,b", "listed again"),
        (b"red/0.png,a,b", "which column"),
        (b"red/0.png,cat\nred/1.png,Cat.", "look like one class"),
        (b"red/0.png,ros\xe9", "CSV UTF-8"),
    ],
)
def test_an_invalid_table_is_rejected_with_its_reason(text, message):
    (write_image_dataset("x", 2) / "labels.csv").write_bytes(text)
    with pytest.raises(UserError, match=message):
        DataSplits("folder", "x/labels.csv", 0)


@pytest.mark.parametrize("layout", ["directories", "devkit", "devkit_tarball", "kaggle", "parquet"])
def test_every_imagenet_layout_gives_the_true_indices(layout):
    indices = [65, 970, 230, 809, 516]
    ids = [list(load_imagenet_classes())[index] for index in indices]
    names = [f"ILSVRC2012_val_{index:08d}.JPEG" for index in range(1, 6)]
    val = Path("x/ILSVRC/Data/CLS-LOC/val" if layout == "kaggle" else "x/val")
    if layout == "parquet":
        write_parquet(
            "x/data/validation-00000-of-00001.parquet",
            "image",
            [generate_image(0)] * 5,
            indices,
            names,
        )
    for name, wnid in zip(names, ids, strict=True) if layout != "parquet" else ():
        directory = val / wnid if layout == "directories" else val
        directory.mkdir(parents=True, exist_ok=True)
        generate_image(0).save(directory / name)
    if layout not in ("directories", "parquet"):
        with pytest.raises(UserError, match="ILSVRC2012_devkit_t12"):
            DataSplits("imagenet", "x", 0).get_split("val")
    if layout == "kaggle":
        rows = [
            f"{name[:-5]},{wnid} 1 2 3 4 {wnid} 5 6 7 8 "
            for name, wnid in zip(names, ids, strict=True)
        ]
        Path("x/LOC_val_solution.csv").write_text(
            "\n".join(["ImageId,PredictionString", *rows[::-1]])
        )
    if layout.startswith("devkit"):
        data = Path("x/ILSVRC2012_devkit_t12/data")
        data.mkdir(parents=True)
        synsets = np.array(
            list(enumerate(ids[::-1], start=1)), dtype=[("ILSVRC2012_ID", "O"), ("WNID", "O")]
        )
        savemat(data / "meta.mat", {"synsets": synsets})
        (data / "ILSVRC2012_validation_ground_truth.txt").write_text("5\n4\n3\n2\n1\n")
    if layout == "devkit_tarball":
        shutil.make_archive(str(data.parent), "gztar", "x", data.parent.name)
        shutil.rmtree(data.parent)
    split = (
        DataSplits("imagenet", "x", 0)
        .get_split("val")
        .remap_labels(list(load_imagenet_classes().values()), "")
    )
    assert [
        split.labels[list(get_labels_by_filename(split)).index(name)] for name in names
    ] == indices
    assert get_labels_by_filename(split)[names[0]] == "sea snake"
    assert split.images.read(4).size == (40, 30)


def test_check_data_reports_unreadable_files_and_leaks():
    write_image_dataset("x/train", 4)
    write_image_dataset("x/val", 2, seed=1)
    assert run_job("check_data", "clean", "data.root=x")["counts"] == {"train": 12, "val": 6}
    assert Path("clean/augmented_batch.png").exists()
    Image.open("x/train/red/1.png").save("x/val/red/copy.bmp")
    Path("x/train/blue/bad.jpg").write_text("not an image")
    assert "2 problem(s)" in run_failing_command("check_data", "data.root=x", "hydra.run.dir=a")
    unreadable, leak = read_csv_rows("a/problems.csv")
    assert unreadable["path"].endswith("bad.jpg") and "copy.bmp" in leak["detail"]


@pytest.mark.parametrize("suffix", ["png", "bmp"])  # BMP files often have equal sizes
def test_a_duplicate_of_a_training_file_is_not_held_out(suffix):
    root = write_image_dataset("x", 40, suffix=suffix)
    original = DataSplits("folder", root, 0.5)
    assert len(original.get_split("val")) == 60
    for file in sorted(root.glob("*/*")):
        file.with_stem(f"{file.stem} copy").write_bytes(file.read_bytes())
    train, val = (
        {Path(split.images.get_path(index)).read_bytes() for index in range(len(split))}
        for split in map(DataSplits("folder", root, 0.5).get_split, ("train", "val"))
    )
    assert val and not train & val and len(train | val) == 120
