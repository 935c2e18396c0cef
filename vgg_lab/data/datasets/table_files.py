"""Reading the rows of a label table, and finding the images that its cells name."""

import contextlib
import csv
import functools
import io
import json
import os
import re
import unicodedata
import urllib.parse
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow.parquet

from vgg_lab.data.datasets.labels import find_split_name
from vgg_lab.data.datasets.masks import detect_masks
from vgg_lab.data.listing import list_images
from vgg_lab.data.reading import SUFFIXES
from vgg_lab.utils.errors import UserError, format_names

Rows = list[tuple[int, list[str]]]  # line numbers and cells
_PREVIEW_SIZE = 65536  # characters
_URL = re.compile(r"[a-z][a-z0-9+]+://|/data/(upload|local-files)/")  # or a Label Studio path
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # which Label Studio adds to an uploaded file's name


def read_rows(file: Path, preview: bool = False) -> Rows:
    """Return the non-empty rows, split at the delimiter that best separates the image names.

    With `preview`, only the start of a text table is read, and decoding errors are ignored.
    """
    suffix = file.suffix.lower()
    try:
        if suffix == ".parquet":
            schema = pyarrow.parquet.read_schema(file)
            titles = [field.name for field in schema if "binary" not in str(field.type)]
            records = pyarrow.parquet.read_table(file, columns=titles).to_pylist()
            return _convert_records(dict(enumerate(records, start=1)))
        with file.open(encoding="utf-8-sig", errors="replace" if preview else "strict") as stream:
            text = "".join(stream.readlines(_PREVIEW_SIZE if preview and suffix != ".json" else -1))
        if suffix == ".json":
            return _convert_records(dict(enumerate(_parse_json_records(text), start=1)))
        if suffix != ".jsonl":
            score = functools.partial(_score_delimiter, text[:_PREVIEW_SIZE])
            return _parse_csv(text, max(",;\t| ", key=score))
        lines = enumerate(text.split("\n"), start=1)
        return _convert_records({n: dict(json.loads(line)) for n, line in lines if line.strip()})
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f'Cannot read {file}: {error}. Save it as "CSV UTF-8".') from None
    except pyarrow.ArrowException as error:
        raise UserError(f"Cannot read the parquet file {file}: {error}") from None
    except (ValueError, TypeError) as error:
        unit = "line" if suffix == ".jsonl" else "image"
        raise UserError(f"{file} does not have one JSON object per {unit}: {error}") from None


def is_image(cell: str) -> bool:
    """Return whether a cell ends in an image suffix."""
    return (_strip_url(cell) if "?" in cell else cell).lower().endswith(SUFFIXES)


def has_image_names(file: Path, finder: "ImageFinder") -> bool:
    """Return whether a file is a table whose first rows name an image."""
    columns = _read_preview_columns(file)
    return any(any(map(is_image, cells)) or finder.is_image_column(cells) for cells in columns)


def has_full_paths(file: Path) -> bool:
    """Return whether a table's first rows name an image by its path relative to the table."""
    names = (cell for cells in _read_preview_columns(file) for cell in cells if is_image(cell))
    return any(os.path.isfile(file.parent / _normalize_path(name)) for name in names)


def get_absolute_paths(root: Path, names: Iterable[str | bytes]) -> list[str]:
    """Return normalized absolute paths, on which tables and lists are joined with a split."""
    prefix = os.path.abspath(root)
    return [os.path.normpath(os.path.join(prefix, os.fsdecode(name))) for name in names]


def get_path_split(path: str) -> str | None:
    """Return the split that the first component of a relative path names."""
    return find_split_name(path.split("/")[0])


class ImageFinder:
    """Finds images by their names in tables, which may lack the directory or the suffix."""

    def __init__(self, directory: Path, paths: list[str] | None = None) -> None:
        self.directory, self._directory_name = directory, Path(os.path.abspath(directory)).name
        if paths is not None:
            self.paths = paths
        self._indices: dict[int, dict[str, list[str]]] = {}  # by the number of path components

    @functools.cached_property
    def paths(self) -> list[str]:
        """The images below `directory`, without segmentation masks."""
        paths = list_images(self.directory).paths
        return [os.fsdecode(path) for path in paths[~detect_masks(self.directory, paths)].tolist()]

    def is_image_column(self, cells: list[str]) -> bool:
        """Return whether a column's first cells, apart from a header, are image IDs."""
        return len(set(filter(self.match_cell, cells[:20]))) >= max(1, 0.6 * (len(cells[:20]) - 1))

    def match_cell(self, cell: str) -> list[tuple[str, str]]:
        """Return (the prefix that `cell` omits, path) for each image that it may denote."""
        if not _URL.match(cell):
            return self._match_tail(_normalize_path(cell))
        # A server's directories need not exist locally, so the longest existing tail is used.
        *directories, name = _normalize_path(_strip_url(cell)).split("/")
        for file_name in dict.fromkeys([name, _UPLOAD_PREFIX.sub("", name)]):
            for start in range(len(directories) + 1):
                if matches := self._match_tail("/".join([*directories[start:], file_name])):
                    return matches
        return []

    def find_paths(self, name: str) -> list[str]:
        """Return the images that a list entry may denote. It may start above `directory`."""
        tail = re.sub(r"^(\.\./|/)+", "", _normalize_path(name))
        matches = self._match_tail(tail)
        if not matches and (marker := f"/{self._directory_name}/") in f"/{tail}":
            matches = self._match_tail(f"/{tail}".partition(marker)[2])
        return [path for prefix, path in matches if not prefix] or [path for _, path in matches]

    def resolve_paths(self, file: Path, line_numbers: dict[str, int], split: str) -> dict[str, str]:
        """Return the path for each cell of a split. The cells are the keys of `line_numbers`."""
        paths = {cell: os.path.normpath(cell.replace("\\", "/")) for cell in line_numbers}
        missing = [c for c in paths if not os.path.isfile(os.path.join(self.directory, paths[c]))]
        matches = {cell: self.match_cell(cell) for cell in missing}
        counts = Counter(prefix for pairs in matches.values() for prefix in dict(pairs))
        # train/ and test/ may contain the same names, so the split's directory takes precedence.
        prefixes = [prefix for prefix in counts if get_path_split(prefix) == split]
        if len(missing) < len(paths):
            prefixes = [""]  # the other cells are full paths, so these must be too
        elif not any(counts[prefix] > len(paths) / 2 for prefix in prefixes):
            prefixes = list(counts)
        for cell in missing:
            origin = f"{file}, line {line_numbers[cell]}"
            candidates = [path for prefix, path in matches[cell] if prefix in prefixes]
            if not candidates:
                hint = "If the images are elsewhere, set data.image_folder."
                if len(missing) < len(paths) or any(matches.values()):
                    hint = "Add the file, or remove the row."
                elif _URL.match(cell):
                    hint = "URLs are not downloaded. Set data.image_folder to a local copy."
                directory = self.directory.resolve()
                raise UserError(f"{origin}: there is no file {cell!r} in {directory}. {hint}")
            if len(candidates) > 1:
                names = format_names(candidates)
                raise UserError(f"{origin}: {cell!r} matches {names}. Set data.image_folder.")
            paths[cell] = candidates[0]
        return paths

    def _match_tail(self, tail: str) -> list[tuple[str, str]]:
        depth = tail.count("/") + 1
        if depth not in self._indices:
            index = self._indices[depth] = defaultdict(list)
            for path in self.paths:
                if len(parts := _normalize_path(path).split("/")) >= depth:
                    index[name := "/".join(parts[-depth:])].append(path)
                    index[name.rpartition(".")[0]].append(path)
        return [
            ("".join(f"{part}/" for part in _normalize_path(path).split("/")[:-depth]), path)
            for path in self._indices[depth].get(tail, ())
        ]


def _read_preview_columns(file: Path) -> list[list[str]]:
    """Return the columns of the first 20 rows, or none if the file is not a table."""
    columns = defaultdict(list)
    with contextlib.suppress(UserError):
        for _, cells in read_rows(file, preview=True)[:20]:
            for index, cell in enumerate(cells):
                columns[index].append(cell)
    return list(columns.values())


def _parse_json_records(text: str) -> list[dict[str, Any]]:
    """Parse an array of objects, or an object whose keys are image names."""
    document = json.loads(text)
    if isinstance(document, dict) and document and all(map(is_image, document)):
        return [
            {"image": name, **(value if isinstance(value, dict) else {"label": value})}
            for name, value in document.items()
        ]
    if isinstance(document, dict) and len(document) == 1:  # {"images": [...]}
        (document,) = document.values()
    if not isinstance(document, list) or not all(isinstance(item, dict) for item in document):
        raise ValueError('expected an array such as [{"image": "1.jpg", "label": "cat"}]')
    if document and {"data", "annotations"} <= document[0].keys():
        raise ValueError("this is Label Studio's full JSON format. Export CSV or JSON-MIN")
    return document


def _convert_records(records: dict[int, dict[str, Any]]) -> Rows:
    header = list({key: None for record in records.values() for key in record})
    cells = {n: ["" if r.get(k) is None else str(r[k]) for k in header] for n, r in records.items()}
    return [(0, header), *cells.items()]


def _parse_csv(text: str, delimiter: str) -> Rows:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return [(line, cells) for line, cells in rows if any(cells)]


def _score_delimiter(text: str, delimiter: str) -> tuple[int, bool, int]:
    rows = [cells for _, cells in _parse_csv(text, delimiter) if len(cells) > 1]
    is_frequent = delimiter != " " and len(rows) > text.strip().count("\n") / 3
    return sum(any(map(is_image, cells)) for cells in rows), is_frequent, len(rows)


def _strip_url(cell: str) -> str:
    """Return the file path in a URL. Label Studio puts that of a local file in the query."""
    if not _URL.match(cell):
        return cell
    path, _, query = cell.partition("?")
    return urllib.parse.unquote(query[2:] if query.startswith("d=") else path)


def _normalize_path(path: str) -> str:
    """Return the same spelling for a path written on any operating system."""
    return unicodedata.normalize("NFC", path).replace("\\", "/").removeprefix("./")
