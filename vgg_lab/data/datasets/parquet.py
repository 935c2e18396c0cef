"""Parquet shards of the Hugging Face Hub, converted once into a format with random access."""

import contextlib
import functools
import hashlib
import io
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow.parquet

from vgg_lab.data.datasets.cache import get_cached_directory
from vgg_lab.data.datasets.group_columns import encode_ids
from vgg_lab.data.datasets.labels import (
    DETECTION_HINT,
    LayoutConfig,
    build_split,
    reject_measurements,
)
from vgg_lab.data.datasets.shards import group_shards, read_pack, select_id_titles, write_pack
from vgg_lab.data.datasets.targets import TaskInferredError, build_raw_targets
from vgg_lab.data.images import PackedImages
from vgg_lab.data.reading import read_image
from vgg_lab.data.split import Split, normalize_class_name
from vgg_lab.utils.errors import UserError, format_names

log = logging.getLogger(__name__)


def find_shards(root: Path) -> dict[str, list[Path]]:
    """Return the parquet files of each split, in `root` or up to two directories down."""
    levels = (sorted(root.glob("*/" * depth + "*.parquet")) for depth in range(3))
    files = [root] if root.is_file() else next(filter(None, levels), [])
    return group_shards({file: (file.stem, file.parent.name) for file in files})


def has_image_bytes(file: Path) -> bool:
    """Return whether a parquet file holds images. Otherwise it may be a table of file names."""
    with _wrap_read_errors(file):
        return any("binary" in str(field.type) for field in pyarrow.parquet.read_schema(file))


def read_splits(root: Path, config: LayoutConfig) -> dict[str, Split]:
    """Return the splits, with the class names in the shards' metadata."""
    config.reject_unused_keys("parquet files", "image_column", "label_column")
    splits = {n: Shards(files, config, root.is_dir()) for n, files in find_shards(root).items()}
    if "test" in splits and len(splits) > 1 and splits["test"].is_unlabeled():
        log.info("%s has no labels, so it is not evaluated.", splits.pop("test").files[0])
    return {name: shards.load_split() for name, shards in splits.items()}


class Shards:
    """The files of one split. Labels are read immediately, and images on demand."""

    def __init__(self, files: list[Path], config: LayoutConfig, require_all: bool = True) -> None:
        self.files, self.config, file = files, config, files[0]
        if len(parents := sorted({str(shard.parent) for shard in files})) > 1:
            raise UserError(f"There are shards in {format_names(parents)}. Set data.root to one.")
        match = re.search(r"-of-(\d+)", file.name)
        if require_all and match and (count := int(match[1])) != len(files):
            raise UserError(f"{file.parent} has {len(files)} of {count} shards like {file.name}.")
        with _wrap_read_errors(file):
            schema = pyarrow.parquet.read_schema(file)
            metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
            features, self.titles = metadata.get("info", {}).get("features", {}), schema.names
            images = [field.name for field in schema if "binary" in str(field.type)]
            labels = [name for name in ("label", "labels", "fine_label") if name in self.titles]
            labels = labels or [name for name in features if "names" in features[name]]
            if "objects" in self.titles and not (labels or config.label_column):
                raise UserError(f"{file} has detection labels. {DETECTION_HINT}")
            self.image_column = self._select_column("image", config.image_column, images)
            labels = labels or [name for name in ("tags", "target") if name in self.titles]
            requested: list[Any] = [*config.get_label_columns()] or [None]
            self.label_titles = [self._select_column("label", name, labels) for name in requested]
            label = self.label_titles[0]
            if pyarrow.types.is_nested(schema.field(label).type) and not config.has_vector_targets:
                message = f"The column {label} of {file} holds lists."
                if "float" in (type_name := str(schema.field(label).type)) or "double" in type_name:
                    raise UserError(f"{message} Set task=multilabel or task=regression.")
                raise TaskInferredError(message)
            used_titles = *self.label_titles, self.image_column
            self.id_titles = select_id_titles(self.titles, config, *used_titles)
            columns = [*self.label_titles, *self.id_titles]
            self.table = pyarrow.parquet.read_table(files, columns=columns)
            self.labels = self.table[label].to_numpy()
        feature = features.get(label, {})  # A list of ClassLabel has its names one level down.
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        self.class_names: list[str] | None = feature.get("names")

    def is_unlabeled(self) -> bool:
        column = self.table[self.label_titles[0]]
        if self.config.has_vector_targets:
            return all(cell in (None, []) for cell in column.to_pylist())
        return set(column.to_pylist()) <= {-1, None}

    @classmethod
    def from_split(cls, root: Path, split: str) -> Self:
        """Open the shards of a benchmark's split."""
        if not (files := find_shards(root).get(split)):
            raise UserError(f"{root} has no {split}-*.parquet file.")
        return cls(files, LayoutConfig())

    def require_classes(self, source: str, classes: Sequence[str] | int) -> list[str]:
        """Check the shards against a benchmark's class names or class count. Return the names."""
        if isinstance(classes, int):
            count, expected = classes, self.class_names or list(map(str, range(classes)))
        else:
            count, expected = len(classes), list(classes)
        actual = self.class_names or expected
        name, prefix = (re.sub(r"\W", "", names[0]).lower() for names in (actual, expected))
        is_in_range = set(self.labels.tolist()) <= set(range(count))
        if len(actual) != count or not name.startswith(prefix) or not is_in_range:
            raise UserError(
                f"{self.files[0]} does not have the classes of {source}. "
                "To read it with its own classes, use data=folder."
            )
        return expected

    def load_split(self) -> Split:
        """Return the images with the shards' own classes."""
        names = self._read_targets() if self.config.has_vector_targets else self._read_classes()
        columns = {title: encode_ids(self.table[title].to_pylist()) for title in self.id_titles}
        origin = f"Parquet files like {self.files[0]}"
        return build_split(self.load_images(), names, origin, columns)

    def _read_classes(self) -> list[str]:
        labels, classes = self.labels.tolist(), dict(enumerate(self.class_names or ()))
        for row, label in enumerate(labels):
            if label in (None, -1) or label != label or (classes and label not in classes):
                raise UserError(f"Row {row} of the shards like {self.files[0]} has no label.")
        names = [normalize_class_name(str(classes.get(label, label))) for label in labels]
        if not classes:
            reject_measurements(self.files[0], self.label_titles[0], names, self.config.task)
        return names

    def _read_targets(self) -> list[str]:
        columns = {title: self.table[title].to_pylist() for title in self.label_titles}
        if len(columns) == 1 and (classes := dict(enumerate(self.class_names or ()))):
            ((title, cells),) = columns.items()
            rows = (cell if isinstance(cell, list) else [cell] for cell in cells)
            columns[title] = [[classes[i] for i in row if i in classes] for row in rows]
        locations = (
            f"Row {row} of the shards like {self.files[0]}" for row in range(len(self.table))
        )
        return build_raw_targets(columns, locations)

    def load_pixels(self) -> np.ndarray:
        """Return the decoded images, which must be small and of one size."""

        def write_pixels(directory: Path) -> None:
            images = (read_image(io.BytesIO(data), name) for name, data in self._read_images())
            arrays = list(map(np.asarray, images))
            if len({pixels.shape for pixels in arrays}) > 1:
                raise UserError(f"The images in {self.files[0]} differ in size. Use data=folder.")
            np.save(directory / "pixels.npy", np.stack(arrays))

        directory = get_cached_directory(self.files, "parquet", write_pixels, "pixels")
        return np.load(directory / "pixels.npy")

    def load_images(self) -> PackedImages:
        """Return the encoded images from the cache, as parquet is readable only by row group."""
        # Images without a path are named after their shard.
        identity = repr([self.image_column, *(file.name for file in self.files)]).encode()
        variant = hashlib.sha256(identity).hexdigest()[:16]
        write_images = functools.partial(write_pack, images=self._read_images())
        return read_pack(get_cached_directory(self.files, "parquet", write_images, variant))

    def _select_column(self, role: str, requested: str | int | None, detected: list[str]) -> str:
        titles = detected if requested is None else [t for t in self.titles if t == requested]
        if len(titles) != 1:
            raise UserError(
                f"{self.files[0]}: cannot determine which column has the {role}s. Use data=folder, "
                f"and set data.{role}_column to one of: {format_names(self.titles, 30)}"
            )
        return titles[0]

    def _read_images(self) -> Iterator[tuple[str, bytes]]:
        for shard in self.files:
            with _wrap_read_errors(shard):
                reader = pyarrow.parquet.ParquetFile(shard)
                batches = reader.iter_batches(256, columns=[self.image_column])
                for row, cell in enumerate(c for batch in batches for c in batch[0].to_pylist()):
                    cell = cell if isinstance(cell, dict) else {"bytes": cell}
                    if not isinstance(cell.get("bytes"), bytes):
                        raise UserError(f"Row {row} of {shard} holds no image.")
                    yield cell.get("path") or f"{shard.name}#{row}", cell["bytes"]


@contextlib.contextmanager
def _wrap_read_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"Cannot read the parquet file {file}: {error}") from None
