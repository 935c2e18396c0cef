"""Corrupt weight files are rejected, and non-zip files get an accurate message."""

import shutil
import zipfile
from pathlib import Path

import pytest
import torch

import vgg_lab
from tests.support import build_small_model, save_model
from vgg_lab.checkpoints import integrity
from vgg_lab.checkpoints.converters.foreign import to_torchvision
from vgg_lab.checkpoints.exports import OnnxModel
from vgg_lab.utils.errors import UserError

RELEASE_DIRECTORY = Path(__file__).parents[1] / "released" / "0.4.0"


def flip_bit(file, offset):
    data = bytearray(file.read_bytes())
    data[offset] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("name", ["finished/checkpoints/best.ckpt", "model.pth", "model.pt2"])
def test_one_flipped_bit_in_a_tensor_is_detected(name):
    file = Path(shutil.copy(RELEASE_DIRECTORY / name, "."))
    with zipfile.ZipFile(file) as archive:
        tensors = [member for member in archive.infolist() if "/data/" in member.filename]
        data = archive.read(max(tensors, key=lambda member: member.file_size))
    flip_bit(file, file.read_bytes().index(data) + len(data) // 2)
    with pytest.raises(UserError, match=f"{file.name} is truncated or corrupt: Bad CRC-32"):
        vgg_lab.load_model(file)


def test_one_flipped_bit_in_an_onnx_file_is_detected():
    file = Path(shutil.copy(RELEASE_DIRECTORY / "model.onnx", "."))
    integrity.append_onnx_checksum(file)
    assert "vgg_lab_crc32" in OnnxModel(file).session.get_modelmeta().custom_metadata_map
    flip_bit(file, file.stat().st_size // 4)
    with pytest.raises(UserError, match="bad CRC-32"):
        OnnxModel(file)


def test_a_file_saved_without_checksums_loads():
    torch.serialization.set_crc32_options(False)
    try:
        file = save_model(build_small_model(), "model.ckpt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert len(vgg_lab.load_model(file).class_names) == 3


def test_a_non_zip_file_loads_safely_or_raises_a_format_error():
    torch.save(to_torchvision(build_small_model()), "old.pth", _use_new_zipfile_serialization=False)
    if integrity._can_load_legacy_format():  # torch 2.11
        assert len(vgg_lab.load_model("old.pth").class_names) == 3
    else:
        with pytest.raises(UserError, match=r"old\.pth is in the non-zip format"):
            vgg_lab.load_model("old.pth")
