"""CIFAR-10 from its tarball, its unpacked directory or the Hugging Face Hub's parquet files."""

import functools
import io
import pickle
import tarfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from vgg_lab.data.datasets import LazySplits, parquet
from vgg_lab.data.images import ArrayImages
from vgg_lab.data.listing import list_entries
from vgg_lab.data.split import Split
from vgg_lab.utils.download import RemoteFile, fetch_file
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.files import get_cache_directory

CLASS_NAMES = "airplane automobile bird cat deer dog frog horse ship truck".split()
TARBALL = "cifar-10-python.tar.gz"
REMOTES = [
    RemoteFile(f"{host}/{TARBALL}", "c58f30108f718f92721af3b95e74349a", "md5")
    for host in ("https://www.cs.toronto.edu/~kriz", "https://dataset.bj.bcebos.com/cifar")
]
_BATCHES = {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}


def find_splits(root: Path | None) -> LazySplits:
    path = _find_or_fetch(root or get_cache_directory("cifar10"))
    return {name: functools.partial(_load_split, path, name) for name in _BATCHES}


def _find_or_fetch(root: Path) -> Path:
    for path in (root / "cifar-10-batches-py", root):
        if all((path / name).is_file() for names in _BATCHES.values() for name in names):
            return path
    for path in (root / TARBALL, root):
        if path.is_file():
            return path
    if root.is_dir() and parquet.find_shards(root):
        return root
    try:
        return fetch_file(REMOTES, root)
    except UserError as error:
        hint = "\nFor your own images, add data=folder." if list_entries(root) else ""
        raise UserError(f"CIFAR-10 is not in {root}. {error}{hint}") from None


def _load_split(path: Path, split: str) -> Split:
    if path.is_dir() and not (path / "test_batch").exists():
        shards = parquet.Shards.from_split(path, split)
        shards.require_classes("cifar10", CLASS_NAMES)
        pixels, labels = shards.load_pixels(), shards.labels.astype(np.int64)
    else:
        try:
            batches = _read_batches(path, _BATCHES[split])
            pixels = np.concatenate([batch[b"data"] for batch in batches]).reshape(-1, 3, 32, 32)
            labels = np.concatenate([batch[b"labels"] for batch in batches]).astype(np.int64)
        except (OSError, EOFError, KeyError, tarfile.TarError, zlib.error, pickle.PickleError) as e:
            hint = "Delete it to download it again."
            raise UserError(f"{path} is not a complete CIFAR-10 ({e}). {hint}") from None
        pixels = np.ascontiguousarray(pixels.transpose(0, 2, 3, 1))
    return Split(ArrayImages(pixels, np.arange(len(labels)), split), labels, CLASS_NAMES)


def _read_batches(path: Path, names: list[str]) -> list[dict[bytes, Any]]:
    if path.is_dir():
        return [_load_batch((path / name).read_bytes()) for name in names]
    batches = {}
    with tarfile.open(path) as archive:
        for member in archive:
            if (name := Path(member.name).name) in names and (file := archive.extractfile(member)):
                batches[name] = _load_batch(file.read())
        while archive.fileobj and archive.fileobj.read(1 << 20):
            pass  # gzip verifies its checksum at the end of the stream
    return [batches[name] for name in names]


def _load_batch(data: bytes) -> dict[bytes, Any]:
    batch = _ArrayUnpickler(io.BytesIO(data), encoding="bytes").load()
    return {key.encode() if isinstance(key, str) else key: value for key, value in batch.items()}


class _ArrayUnpickler(pickle.Unpickler):
    """Loads only NumPy arrays, because an unrestricted pickle can call any function."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        if module.startswith("numpy.") and name == "_reconstruct":
            return np.empty(0).__reduce__()[0]
        if (module, name) == ("_codecs", "encode"):
            return str.encode
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")
