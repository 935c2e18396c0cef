"""CIFAR-100, MNIST, Fashion-MNIST and SVHN, from torchvision's downloads or from local copies."""

import contextlib
import functools
import gzip
from pathlib import Path

import numpy as np
from filelock import FileLock
from torchvision import datasets
from torchvision.datasets.utils import check_integrity

from vgg_lab.data.datasets import LazySplits, parquet
from vgg_lab.data.datasets.arrays import build_array_images
from vgg_lab.data.split import Split
from vgg_lab.utils.download import RemoteFile, fetch_file
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.files import get_cache_directory

_DATASETS = {
    "cifar100": datasets.CIFAR100,
    "mnist": datasets.MNIST,
    "fashion_mnist": datasets.FashionMNIST,
    "svhn": datasets.SVHN,
}


def find_splits(root: Path | None, name: str) -> LazySplits:
    """Return the train and test splits, which are downloaded to `root` if they are missing."""
    root = root or get_cache_directory(name)
    if root.is_file() or root.name == datasets.CIFAR100.base_folder:
        root = root.parent
    return {split: functools.partial(_load_split, name, root, split) for split in ("train", "test")}


def _load_split(name: str, root: Path, split: str) -> Split:
    classes = datasets.FashionMNIST.classes if name == "fashion_mnist" else list("0123456789")
    prefix = "train" if split == "train" else "t10k"
    idx_files = [sorted(root.glob(f"{prefix}-{part}*ubyte*")) for part in ("images", "labels")]
    if parquet.find_shards(root):
        shards = parquet.Shards.from_split(root, split)
        classes = shards.require_classes(name, 100 if name == "cifar100" else classes)
        pixels, labels = shards.load_pixels(), shards.labels
    elif all(idx_files) and name.endswith("mnist"):
        pixels, labels = (_read_idx(next(filter(Path.is_file, files))) for files in idx_files)
    else:
        dataset = _load_torchvision_dataset(name, root, split)
        pixels, labels = dataset.data, dataset.labels if name == "svhn" else dataset.targets
        classes = dataset.classes if name == "cifar100" else classes
    images = build_array_images(np.asarray(pixels), root, split)
    return Split(images, np.asarray(labels).astype(np.int64), list(classes))


def _load_torchvision_dataset(name: str, root: Path, split: str) -> datasets.VisionDataset:
    load = functools.partial(_DATASETS[name], root, split if name == "svhn" else split == "train")
    try:
        with FileLock(get_cache_directory(name) / ".torchvision.lock"):
            with contextlib.suppress(RuntimeError):  # its files are missing or corrupt
                return load()
            _fetch_archives(name, root, split)
            return load(download=True)  # which now only verifies and extracts
    except (OSError, RuntimeError, UserError) as error:
        raise UserError(
            f"There is no {name} in {root}. {error}\nPut torchvision's files or the Hugging Face "
            "Hub's parquet files there. For your own images, use data=folder."
        ) from None


def _fetch_archives(name: str, root: Path, split: str) -> None:
    """Put a dataset's archives where torchvision expects them. Its downloads have no timeout."""
    dataset_class = _DATASETS[name]
    if name == "svhn":
        url, file_name, md5 = dataset_class.split_list[split]
        archives = [(root / file_name, md5, [url])]
    elif name == "cifar100":
        archives = [(root / dataset_class.filename, dataset_class.tgz_md5, [dataset_class.url])]
    else:
        directory = root / dataset_class.__name__ / "raw"
        archives = [
            (directory / file_name, md5, [mirror + file_name for mirror in dataset_class.mirrors])
            for file_name, md5 in dataset_class.resources
        ]
    for file, md5, urls in archives:
        if not check_integrity(file, md5):
            file.unlink(missing_ok=True)  # an interrupted download of torchvision's
            fetch_file([RemoteFile(url, md5, "md5") for url in urls], file.parent).replace(file)


def _read_idx(file: Path) -> np.ndarray:
    """Read MNIST's IDX format: the number of dimensions, their sizes, and then bytes."""
    try:
        data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape.tolist())
    except (OSError, EOFError, ValueError, IndexError) as error:
        raise UserError(f"{file} is truncated or corrupt: {error}") from None
