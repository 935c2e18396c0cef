"""Images as pixel values: in .npz files (Keras, MedMNIST) or in table cells (FER2013)."""

import math
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from vgg_lab.data.datasets.group_columns import encode_ids, is_id_title
from vgg_lab.data.datasets.labels import (
    MULTILABEL_HINT,
    LayoutConfig,
    build_split,
    find_split_name,
    strip_split_name,
)
from vgg_lab.data.datasets.targets import TaskInferredError, build_raw_targets
from vgg_lab.data.images import ArrayImages
from vgg_lab.data.split import Split, normalize_class_name
from vgg_lab.utils.errors import UserError, format_names

_MIN_PIXELS = 64
_PIXEL_STRING = re.compile(rf"[\d.]++( ++[\d.]++){{{_MIN_PIXELS - 1},}}")
_PIXEL_TITLE = re.compile(r"(?i)(pixel|pix|px)[ _]?\d+|\d+x\d+")


def read_npz(file: Path, config: LayoutConfig) -> dict[str, Split]:
    """Return the splits. An array's name gives its split, and its shape its role."""
    config.reject_unused_keys(str(file))
    try:
        with np.load(file) as archive:
            arrays = dict(archive)
    except (ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise UserError(f"{file} is not an .npz file of non-object arrays: {error}") from None
    classes = arrays.pop("class_names", arrays.pop("classes", None))
    split_names, splits = {key: find_split_name(key) or "train" for key in arrays}, {}
    for name in dict.fromkeys(split_names.values()):
        members = {key: array for key, array in arrays.items() if split_names[key] == name}
        id_arrays = _pop_id_arrays(members, config)
        *labels, pixels = sorted(members.values(), key=lambda array: array.ndim)
        if len(labels) != 1 or pixels.ndim < 3 or labels[0].shape[:1] != (len(pixels) or -1,):
            shapes = format_names([f"{key} {array.shape}" for key, array in arrays.items()])
            raise UserError(
                f"{file} contains {shapes}. Each split needs an image array and a label array of "
                "equal length, such as x_train and y_train."
            )
        images = build_array_images(pixels, file, f"{file.name}/{name}")
        matrix = labels[0].reshape(len(pixels), -1)
        if config.has_vector_targets:
            locations = (f"{file}, row {row} of {name}" for row in range(len(matrix)))
            names = build_raw_targets(_name_columns(matrix, classes, file), locations)
        else:
            names = _decode_labels(matrix, classes, file)
        if invalid := [title for title, ids in id_arrays.items() if ids.size != len(pixels)]:
            raise UserError(f"{file}: the array {invalid[0]} does not have one ID per image.")
        columns = {title: encode_ids(ids.ravel().tolist()) for title, ids in id_arrays.items()}
        splits[name] = build_split(images, names, f"The {name} arrays of {file}", columns)
    return splits


def build_array_images(pixels: np.ndarray, origin: Path, name: str) -> ArrayImages:
    """Convert grayscale or RGB images, channels first or last, to uint8 (N, height, width, 3)."""
    if pixels.ndim == 3:
        pixels = pixels[..., None]
    elif pixels.shape[-1] not in (1, 3):
        pixels = np.moveaxis(pixels, 1, -1)
    low, high = pixels.min(), pixels.max()
    if pixels.ndim != 4 or pixels.shape[-1] not in (1, 3) or not 0 <= low <= high <= 255:
        raise UserError(
            f"{origin} has images of shape {pixels.shape[1:]}, with values from {low} to {high}. "
            "They must have 1 or 3 channels, and values from 0 to 1 or from 0 to 255."
        )
    if pixels.dtype != np.uint8:
        pixels = (pixels * (255.0 if high <= 1 else 1.0)).round().astype(np.uint8)
    return ArrayImages(pixels.repeat(3 // pixels.shape[-1], axis=-1), np.arange(len(pixels)), name)


def find_pixel_columns(header: Sequence[str], columns: Mapping[int, Sequence[str]]) -> list[int]:
    """Return the column of each pixel, or the one column that holds all pixels of an image."""
    indices = [index for index in columns if _PIXEL_TITLE.fullmatch(header[index])]
    if len(indices) >= _MIN_PIXELS:
        return indices
    titles = {index: header[index].lower() for index in columns}
    indices = [n for n, title in titles.items() if "pixel" in title and "encoded" not in title]
    return [index for index in indices if _PIXEL_STRING.fullmatch(columns[index][0])][:1]


def parse_pixels(file: Path, lines: Sequence[int], columns: Sequence[Sequence[str]]) -> ArrayImages:
    """Return one square image per row. Three values per pixel are interleaved RGB."""
    rows: list[np.ndarray] = []
    for line, *cells in zip(lines, *columns, strict=True):
        try:
            rows.append(np.array(" ".join(cells).split(), dtype=np.float32))
        except ValueError as error:
            raise UserError(f"{file}, line {line}: a pixel is not a number: {error}") from None
        if (count := len(rows[-1])) != len(rows[0]):
            raise UserError(f"{file}, line {line} has {count} pixel values, not {len(rows[0])}.")
    for channel_count in (1, 3):
        size = math.isqrt(len(rows[0]) // channel_count)
        if size * size * channel_count == len(rows[0]):
            pixels = np.stack(rows).reshape(-1, size, size, channel_count)
            return build_array_images(pixels, file, file.name)
    raise UserError(
        f"{file} has {len(rows[0])} pixel values per row, which is not a square image. "
        "Save the images and labels as arrays in an .npz file."
    )


def _pop_id_arrays(arrays: dict[str, np.ndarray], config: LayoutConfig) -> dict[str, np.ndarray]:
    """Remove ID arrays such as train_patient_id from `arrays`, and return those to group by."""
    id_arrays = {}
    for key in list(arrays):
        title = strip_split_name(key).replace(" ", "_")
        is_requested = config.group_column in (key, title)
        if len(arrays) > 2 and (is_requested or is_id_title(title.removesuffix("s"))):
            ids = arrays.pop(key)
            if is_requested or config.group_column is None:
                id_arrays[title] = ids
    return id_arrays


def _name_columns(matrix: np.ndarray, classes: np.ndarray | None, file: Path) -> dict[str, list]:
    """Return the columns of a target matrix, by the names in `classes` or by index."""
    default_names = range(matrix.shape[1]) if matrix.shape[1] > 1 else ["target"]
    names = default_names if classes is None else classes.tolist()
    titles = [normalize_class_name(x if isinstance(x, bytes) else str(x)) for x in names]
    if len(set(titles)) != matrix.shape[1]:
        raise UserError(
            f"{file} has {matrix.shape[1]} label columns, but {len(set(titles))} names."
        )
    return dict(zip(titles, matrix.T.tolist(), strict=True))


def _decode_labels(labels: np.ndarray, classes: np.ndarray | None, file: Path) -> list[str]:
    """Return the class name for each row of one-hot vectors, class indices or names."""
    if labels.shape[1] > 1:
        if not np.isin(labels, (0, 1)).all():
            hint = "Set task=multilabel or task=regression."
            raise UserError(f"The labels in {file} are not one-hot. {hint}")
        if (labels.sum(axis=1) > 1).any():
            raise TaskInferredError(f"The labels in {file} are multi-hot.")
        if not labels.any(axis=1).all():
            raise UserError(f"Some rows of the labels in {file} mark no class. {MULTILABEL_HINT}")
        labels = labels.argmax(axis=1)
    if labels.dtype.kind in "iufb":
        is_valid = np.isin(labels, np.arange(2**16 if classes is None else len(classes)))
        if not is_valid.all():
            raise UserError(
                f"The label {labels[~is_valid][0]} in {file} is not a class index. "
                "For measurements, set task=regression."
            )
        labels = labels.astype(int) if classes is None else classes[labels.astype(int)]
    return [
        normalize_class_name(x if isinstance(x, bytes) else str(x)) for x in labels.ravel().tolist()
    ]
