"""Detecting weight files that are corrupt, or that torch cannot load without running code."""

import functools
import io
import pickle
import tarfile
import zipfile
import zlib
from pathlib import Path

import torch

from vgg_lab.utils.errors import UserError

_CHUNK_BYTES = 1 << 22
_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
# A serialized `metadata_props` entry. Protocol buffers allow a field to be appended to a message.
_ONNX_TRAILER = b"\x72\x2a\x0a\x0dvgg_lab_crc32\x12\x19"
_ONNX_TRAILER_BYTES = len(_ONNX_TRAILER) + 25


def verify_zip_checksums(file: Path) -> None:
    """Check the CRC-32 of each member of a zip file, which `torch.load` does not do."""
    try:
        with zipfile.ZipFile(file) as archive:
            # After torch.serialization.set_crc32_options(False), every stored CRC is 0.
            if not any(member.CRC for member in archive.infolist()):
                return
            for member in archive.infolist():
                with archive.open(member) as stream:
                    while stream.read(_CHUNK_BYTES):
                        pass
    except (FileNotFoundError, PermissionError, MemoryError):
        raise
    except Exception as error:  # A corrupt header raises many exception types.
        raise UserError(f"{file} is truncated or corrupt: {error}") from None


def append_onnx_checksum(file: Path) -> None:
    """Append the file's length and CRC-32 as ONNX metadata. The format has no checksum."""
    length = file.stat().st_size
    checksum = _compute_crc32(file, length)
    with file.open("ab") as stream:
        stream.write(_ONNX_TRAILER + b"%016x:%08x" % (length, checksum))


def verify_onnx_checksum(file: Path) -> None:
    """Check the CRC-32 from `append_onnx_checksum`, unless a tool has changed the file's length."""
    length = file.stat().st_size - _ONNX_TRAILER_BYTES
    with file.open("rb") as stream:
        stream.seek(max(length, 0))
        prefix, _, checksum = stream.read().rpartition(b":")
    has_checksum = prefix == _ONNX_TRAILER + b"%016x" % length
    if has_checksum and checksum != b"%08x" % _compute_crc32(file, length):
        raise UserError(
            f"{file} is corrupt: bad CRC-32. Export it again. If you edited it intentionally, "
            "delete its metadata entry vgg_lab_crc32."
        )


def _compute_crc32(file: Path, length: int) -> int:
    checksum = 0
    with file.open("rb") as stream:
        for offset in range(0, length, _CHUNK_BYTES):
            checksum = zlib.crc32(stream.read(min(_CHUNK_BYTES, length - offset)), checksum)
    return checksum


def check_serialization_format(file: Path) -> None:
    """Reject a file in the format of PyTorch before 1.6, unless this torch loads it safely."""
    if is_unsupported_legacy_file(file):
        raise UserError(
            f"{file} is in the non-zip format of PyTorch before 1.6, which torch "
            f"{torch.__version__} cannot load without allowing it to run code. Use a .safetensors "
            "copy, or convert it with torch 2.11: "
            "torch.save(torch.load(FILE, weights_only=True), NEW_FILE). For torchvision's VGGs, "
            "pass the name instead, as in weights=vgg19."
        )


def is_unsupported_legacy_file(file: Path) -> bool:
    """Return whether `file` has a non-zip torch format that `weights_only=True` rejects."""
    with file.open("rb") as stream:
        header = stream.read(tarfile.BLOCKSIZE)
    if _LEGACY_MAGIC in header[:32]:
        return not _can_load_legacy_format()
    # PyTorch 0.1 wrote tar files, which `weights_only=True` has never accepted.
    return header[257:262] == b"ustar" and b"sys_info" in header[:100]


@functools.cache
def _can_load_legacy_format() -> bool:
    torch.save({}, stream := io.BytesIO(), _use_new_zipfile_serialization=False)
    stream.seek(0)
    try:
        torch.load(stream, weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True
