"""Archives, shards and the caches that they are unpacked into."""

import io
import json
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import pyarrow.parquet
import pytest

from tests.data.layout_support import load_labels, load_splits, write_files, write_lines
from vgg_lab.data import listing
from vgg_lab.data.datasets import archives
from vgg_lab.utils.errors import UserError

MEMBERS = [("cat/0.jpg", b"zero"), ("dog/1.jpg", b"one"), ("dog/2.jpg", b"two")]
EXPECTED = {"train": {"0": "cat", "1": "dog", "2": "dog"}}


def write_archive(name, members=MEMBERS):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".zip"):
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
            for path, data in members:
                archive.writestr(path, data)
        return name
    with tarfile.open(name, "w:gz" if name.endswith("gz") else "w") as archive:
        for path, data in members:
            member = tarfile.TarInfo(path)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return name


def read_contents(split):
    files = map(split.images.get_file, range(len(split)))
    return [file.read_bytes() if isinstance(file, Path) else file.read() for file in files]


@pytest.mark.parametrize("length", [2048, 2048 + 100, 2048 + 513, 3072])
def test_a_truncated_tar_is_rejected(length):
    os.truncate(write_archive("a.tar"), length)
    with pytest.raises(UserError, match=r"Cannot unpack a\.tar"):
        load_splits("a.tar")
    assert not list(Path("cache").rglob("*.jpg"))


def test_a_bad_gzip_checksum_is_rejected():
    data = bytearray(Path(write_archive("a.tgz")).read_bytes())
    data[-6] ^= 1
    Path("a.tgz").write_bytes(data)
    with pytest.raises(UserError, match="CRC"):
        load_splits("a.tgz")


@pytest.mark.parametrize("name", ["a.zip", "a.tar"])
def test_backslashes_separate_directories(name):
    write_archive(name, [(path.replace("/", "\\"), data) for path, data in MEMBERS])
    assert load_labels(name) == EXPECTED


@pytest.mark.parametrize(("encoding", "placeholder"), [("utf-8", "cafXX"), ("cp437", "cafX")])
def test_zip_names_without_the_utf8_flag(encoding, placeholder):
    file = Path(write_archive("a.zip", [(f"{placeholder}/3.jpg", b""), *MEMBERS]))
    file.write_bytes(file.read_bytes().replace(placeholder.encode(), "café".encode(encoding)))
    assert load_labels(file)["train"]["3"] == "café"


@pytest.mark.parametrize("name", ["a.zip", "a.tar"])
@pytest.mark.parametrize(
    ("member", "message"),
    [
        ("cat\\0.jpg", "collide"),
        ("./cat/0.jpg", "collide"),
        ("cat/0.jpg/1.jpg", "collide"),
        ("dog", "collide"),
        ("../3.jpg", "outside"),
    ],
)
def test_colliding_and_escaping_members_are_rejected(name, member, message):
    with pytest.raises(UserError, match=message):
        load_splits(write_archive(name, [*MEMBERS, (member, b"other")]))


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
def test_an_archive_over_the_size_limit_is_rejected(name, monkeypatch):
    write_archive(name, [*MEMBERS, ("cat/3.jpg", bytes(10**6))])
    monkeypatch.setattr(archives, "_RATIO_FREE_BYTES", 10**5)
    with pytest.raises(UserError, match="over the limit for archives"):
        load_splits(name)
    assert not list(Path("cache").rglob("*.jpg"))


def test_an_archive_has_one_unpacked_copy():
    load_splits(write_archive("a.zip"))
    (unpacked_file,) = Path("cache").rglob("0.jpg")
    change_time = unpacked_file.stat().st_ctime_ns
    shutil.copy("a.zip", "b.zip")
    Path("a.zip").rename("c.zip")
    assert load_labels("b.zip") == load_labels("c.zip") == EXPECTED
    assert [file.stat().st_ctime_ns for file in Path("cache").rglob("0.jpg")] == [change_time]
    Path("c.zip").unlink()
    assert len(load_splits(write_archive("b.zip", MEMBERS[:2]))["train"]) == 2
    assert len(list(Path("cache").rglob("0.jpg"))) == 1


def write_shard(name, labels, suffix="cls", start=0):
    members = []
    for index, label in enumerate(labels, start):
        members += [(f"{index}.jpg", b"%d" % index), (f"{index}.{suffix}", str(label).encode())]
    return write_archive(name, members)


@pytest.mark.parametrize("container", ["archive", "parquet", "webdataset"])
def test_a_purged_or_truncated_cache_is_rebuilt(container):
    root = write_archive("a.zip")
    if container == "parquet":
        table = pyarrow.table({"image": [b"zero", b"one"], "label": [0, 1]})
        pyarrow.parquet.write_table(table, root := "a.parquet")
    elif container == "webdataset":
        root = Path(write_shard("x/0.tar", [0, 1])).parent
    expected = read_contents(load_splits(root)["train"])
    files = [file for file in Path("cache").rglob("*") if file.is_file()]
    for file in files:
        for corrupt in (os.unlink, lambda path: os.truncate(path, 1)):
            corrupt(file)
            assert read_contents(load_splits(root)["train"]) == expected


def test_a_truncated_listing_is_rebuilt(monkeypatch):
    write_files("a/0.jpg", "b/1.jpg")
    monkeypatch.setattr(listing, "MIN_CACHED_FILE_COUNT", 1)
    monkeypatch.setattr(listing.time, "time_ns", lambda: 2**63)
    listing.list_images(Path("x"))
    (file,) = Path("cache").rglob("*.npz")
    size = file.stat().st_size
    for length in (0, 3, size // 2):
        os.truncate(file, length)
        assert len(listing.list_images(Path("x")).paths) == 2 and file.stat().st_size == size


def test_webdataset_shards_with_class_names():
    write_shard("x/train/0.tar", [0, 1])
    write_shard("x/train/1.tar", [1], start=2)
    write_shard("x/test/0.tar", [0])
    write_lines("classnames.txt", ["cat", "dog"])
    assert load_labels() == EXPECTED | {"test": {"0": "cat"}}
    assert read_contents(load_splits()["train"]) == [b"0", b"1", b"2"]
    write_lines("train/nshards.txt", [3])
    with pytest.raises(UserError, match="states 3 shards"):
        load_splits()


@pytest.mark.parametrize("root", ["x", "x/pets-train-000000.tar"])
def test_webdataset_json_gives_labels_and_groups(root):
    records = [json.dumps({"label": index % 2, "patient_id": index // 2}) for index in range(4)]
    write_shard("x/pets-train-000000.tar", records, "json")
    split = load_splits(root)["train"]
    assert split.labels.tolist() == [0, 1, 0, 1]
    assert split.groups.tolist() == [b"0", b"0", b"1", b"1"]


def test_webdataset_without_labels_or_with_a_truncated_shard():
    write_shard("x/0.tar", ["a cat", "a dog"], "txt")
    with pytest.raises(UserError, match=r"WebDataset shards .* have no cls"):
        load_splits()
    os.truncate(write_shard("x/0.tar", [0, 1]), 2048)
    with pytest.raises(UserError, match="truncated"):
        load_splits()
