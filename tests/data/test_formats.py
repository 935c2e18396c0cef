"""Label Studio exports, pixel tables, TIFF variants, DICOM, and formats that are not supported."""

import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image

from tests.data.layout_support import load_labels, load_splits, write_files, write_lines
from tests.support import generate_image
from vgg_lab.data.reading import UnreadableImageError, read_image, read_size, to_upright_rgb
from vgg_lab.utils.errors import UserError

RAMP = np.tile(np.arange(256), (4, 1))


@pytest.mark.parametrize(
    ("url", "file"),
    [
        ("/data/upload/photo{}_4f.jpg", "upload/photo{}_4f.jpg"),
        ("/data/upload/3/0a1b2c3d-photo{}.jpg", "upload/0a1b2c3d-photo{}.jpg"),
        ("/data/upload/3/0a1b2c3d-photo{}.jpg", "upload/photo{}.jpg"),
        ("/data/local-files/?d=home/my%20set/photo%20{}.jpg", "upload/my set/photo {}.jpg"),
        ("s3://bucket/a/photo{}.jpg?signature=1", "upload/photo{}.jpg"),
    ],
)
def test_label_studio_csv(url, file):
    write_files(file.format(0), file.format(1))
    rows = [
        f"{url.format(index)},{index},{label},1,{index},2.5"
        for index, label in enumerate(["cat", "dog"])
    ]
    write_lines("export.csv", ["image,id,choice,annotator,annotation_id,lead_time", *rows])
    expected = {"train": {Path(file.format(0)).stem: "cat", Path(file.format(1)).stem: "dog"}}
    assert load_labels() == expected
    assert load_labels("x/export.csv", label_column="choice", image_folder="upload") == expected


@pytest.mark.parametrize("root", ["x", "x/fer2013.csv"])
def test_fer2013(root):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 8))
    usages = ["Training"] * 2 + ["PublicTest"] * 2 + ["PrivateTest"] * 2
    rows = [
        f"{index % 2},{' '.join(map(str, pixels[index].ravel()))},{usages[index]}"
        for index in range(6)
    ]
    write_lines("fer2013.csv", ["emotion,pixels,Usage", *rows])
    splits = load_splits(root)
    assert list(splits) == ["train", "val", "test"]
    assert np.array_equal(splits["val"].images.pixels[..., 0], pixels[2:4])
    assert splits["test"].labels.tolist() == [0, 1]
    write_lines("fer2013.csv", ["emotion,pixels,Usage", rows[0], rows[1].replace(" ", " 1 ", 1)])
    with pytest.raises(UserError, match="line 3 has 65 pixel values"):
        load_splits(root)


def test_a_table_with_one_column_per_pixel():
    header = ",".join(["label", *(f"pixel{index}" for index in range(64))])
    write_lines(
        "train.csv",
        [header, *(",".join(map(str, [label, *range(label, label + 64)])) for label in (3, 7))],
    )
    split = load_splits("x/train.csv")["train"]
    assert split.class_names == ["3", "7"] and split.images.pixels[1, 1, 0, 0] == 15


@pytest.mark.parametrize(
    ("files", "root", "format_name"),
    [
        (["a/0.nii.gz", "b/1.nii.gz"], "x", "NIfTI"),
        (["a/0.mp4"], "x", "video"),
        (["train.tfrecord-00000-of-00001"], "x", "TFRecord"),
        (["train/data.arrow", "train/state.json"], "x", "Arrow"),
        (["data.h5"], "x/data.h5", "HDF5"),
        (["data.mat"], "x/data.mat", "MATLAB"),
        (["labels.xlsx"], "x/labels.xlsx", "Excel"),
        (["train.7z"], "x/train.7z", "7-Zip"),
        (["0.svs", "t.csv"], "x/t.csv", "whole-slide"),
    ],
)
def test_an_unsupported_format_is_reported_and_no_key_is_suggested(files, root, format_name):
    write_files(*files)
    if "t.csv" in files:
        write_lines("t.csv", ["id,label", "0,a"])
    with pytest.raises(UserError, match=f"{format_name} files .* not supported") as error:
        load_splits(root)
    assert "Set data." not in str(error.value) and "set data." not in str(error.value)


@pytest.mark.parametrize("values", [np.uint16(RAMP * 257), np.float32(RAMP / 255)])
def test_white_is_zero_above_eight_bits(values):
    Image.fromarray(values).save("x.tif", tiffinfo={262: 0})
    assert np.array_equal(np.array(read_image(Path("x.tif")))[..., 0], 255 - RAMP)
    assert to_upright_rgb(Image.open("x.tif")).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("is_premultiplied", [False, True])
def test_a_near_infrared_band_is_not_alpha(is_premultiplied):
    def save_with_band(band):
        image = generate_image(0)
        image.putalpha(Image.fromarray(np.uint8(band)))
        image.save("x.tif")
        if is_premultiplied:  # the tag ExtraSamples, from 2 to 1
            tag = bytes.fromhex("5201 0300 01000000")
            data = Path("x.tif").read_bytes()
            assert tag + b"\2" in data
            Path("x.tif").write_bytes(data.replace(tag + b"\2", tag + b"\1"))

    infrared = np.random.default_rng(0).integers(10, 30, (30, 40))
    infrared[0] = 255  # saturated
    save_with_band(infrared)
    assert np.array_equal(read_image(Path("x.tif")), generate_image(0))
    save_with_band(np.tri(30, 40) * 255)
    image = read_image(Path("x.tif"))
    assert image.getpixel((39, 0)) == (255, 255, 255)
    assert image.getpixel((0, 29)) == generate_image(0).getpixel((0, 29))


def write_dicom(path, values, photometric="MONOCHROME2", bits_stored=12, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(values, photometric, bits_stored)
    dataset.update(tags)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return Path(path)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (np.uint16(RAMP * 16), {}, RAMP),
        (np.uint16(RAMP * 16), {"photometric": "MONOCHROME1"}, 255 - RAMP),
        (np.uint16(RAMP * 4), {"photometric": "MONOCHROME1", "bits_stored": 16}, 255 - RAMP),
        (np.uint16([RAMP * 16, RAMP]), {}, RAMP),
        (np.uint8(np.dstack([RAMP] * 3)), {"photometric": "RGB", "bits_stored": 8}, RAMP),
        (
            np.int16(RAMP + 900),
            {"RescaleSlope": 1, "RescaleIntercept": -1000, "WindowCenter": 28, "WindowWidth": 256},
            RAMP,
        ),
    ],
)
def test_dicom_applies_rescale_window_and_photometric(values, options, expected):
    for name in ("x.dcm", "IM0001"):
        file = write_dicom(name, values, **options)
        assert np.abs(np.array(read_image(file), int)[..., 0] - expected).max() <= 1
        assert read_size(file) == (256, 4)


def test_dicom_class_directories_are_grouped_by_patient():
    for index in range(8):
        write_dicom(
            f"x/{'ab'[index // 4]}/{index}.dcm", np.uint16(RAMP), PatientID=f"P{index // 2}"
        )
    split = load_splits()["train"]
    assert split.class_names == ["a", "b"]
    assert split.groups.tolist() == [b"P%d" % (index // 2) for index in range(8)]


def test_dicom_errors_name_the_file_and_the_extra(monkeypatch):
    file = write_dicom("x/a/0.dcm", np.uint16(RAMP))
    Path("truncated.dcm").write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UnreadableImageError, match=r"truncated\.dcm"):
        read_image(Path("truncated.dcm"))
    monkeypatch.setitem(sys.modules, "pydicom", None)
    for action in (load_splits, lambda: read_image(file)):
        with pytest.raises(UserError, match=r"vgg-lab\[dicom\]"):
            action()
