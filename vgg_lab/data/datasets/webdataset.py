"""Directories of WebDataset shards: tar files in which KEY.jpg is beside KEY.cls or KEY.json."""

import contextlib
import functools
import itertools
import json
import os
import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vgg_lab.data.datasets.archives import TAR_SUFFIXES, SizeLimit, open_tar
from vgg_lab.data.datasets.cache import get_cached_directory
from vgg_lab.data.datasets.group_columns import encode_ids
from vgg_lab.data.datasets.labels import (
    LayoutConfig,
    MissingLabelsError,
    build_split,
    reject_measurements,
    skip_unlabeled_test,
)
from vgg_lab.data.datasets.shards import group_shards, read_pack, select_id_titles, write_pack
from vgg_lab.data.datasets.table_files import is_image
from vgg_lab.data.datasets.targets import TaskInferredError, build_raw_targets
from vgg_lab.data.io.formats import describe_formats
from vgg_lab.data.listing import is_ignored_name
from vgg_lab.data.split import Split, normalize_class_name
from vgg_lab.utils.errors import UserError, format_names

_LABEL_FIELDS = ("cls", "label", "class", "category", "class_id")
_MAX_FIELD_LENGTH = 200  # longer text is a caption, not a label or an ID


def find_shards(root: Path) -> dict[str, list[Path]]:
    """Return the tar files of each split, in `root` or up to two directories down."""
    for depth in range(3):
        files = [f for f in root.glob("*/" * depth + "*") if f.name.lower().endswith(TAR_SUFFIXES)]
        names = {file: file.relative_to(root).parts[::-1] for file in sorted(files)}
        if shards := group_shards(
            {f: n for f, n in names.items() if not any(map(is_ignored_name, n))}
        ):
            return shards
    return {}


def has_json_labels(file: Path) -> bool:
    """Return whether an archive is a shard with labels in KEY.json, unlike any other layout."""
    if not file.name.lower().endswith(TAR_SUFFIXES):
        return False
    # Errors are reported when the archive is unpacked.
    with contextlib.suppress(Exception), tarfile.open(file) as archive:
        members = {member.name: member for member in itertools.islice(archive, 5)}
        for name in filter(is_image, members):
            member = members.get(os.path.splitext(name)[0] + ".json")
            if member and member.size < 1 << 20 and (stream := archive.extractfile(member)):
                return not json.load(stream).keys().isdisjoint(_LABEL_FIELDS)
    return False


def read_splits(
    root: Path, shards: dict[str, list[Path]], config: LayoutConfig
) -> dict[str, Split]:
    """Return the labeled images of each split's shards."""
    config.reject_unused_keys("WebDataset shards", "label_column")
    splits = {}
    for name, files in shards.items():
        with skip_unlabeled_test(name, len(shards), files[0]):
            splits[name] = _read_split(root, files, config)
    return splits


def _read_split(root: Path, files: list[Path], config: LayoutConfig) -> Split:
    count_file = files[0].with_name("nshards.txt")
    count = count_file.read_bytes().strip() if count_file.is_file() else b""
    if count.isdigit() and root.is_dir() and int(count) != len(files):
        raise UserError(f"{count_file} states {int(count)} shards, but there are {len(files)}.")
    directory = get_cached_directory(files, "webdataset", functools.partial(_pack_shards, files))
    images, fields = read_pack(directory), json.loads((directory / "fields.json").read_bytes())
    titles = list(dict.fromkeys(title for sample in fields for title in sample))
    columns = list(map(str, config.get_label_columns()))
    requested = columns or _LABEL_FIELDS
    if (title := next((title for title in requested if title in titles), None)) is None:
        hint = f"Set data.label_column to one of: {format_names(titles, 30)}" if titles else ""
        raise MissingLabelsError(
            f"The WebDataset shards like {files[0]} have no {requested[0]} beside their images. "
            + (hint or "If they are archives of directories, unpack them.")
        )
    label_titles, origin = columns or [title], f"WebDataset shards like {files[0]}"
    id_titles = select_id_titles(titles, config, *label_titles)
    ids = {name: encode_ids(sample.get(name) for sample in fields) for name in id_titles}
    if config.has_vector_targets:
        cells = {name: [sample.get(name) for sample in fields] for name in label_titles}
        locations = map(images.get_path, range(len(fields)))
        return build_split(images, build_raw_targets(cells, locations), origin, ids)
    values = [sample.get(title) for sample in fields]
    if any(isinstance(value, list) for value in values):
        raise TaskInferredError(f"The field {title} in {files[0]} holds lists.")
    labels = [
        "" if value in (None, -1, "-1") else normalize_class_name(str(value)) for value in values
    ]
    if "" in labels:
        error_type = UserError if any(labels) else MissingLabelsError
        raise error_type(f"{images.get_path(labels.index(''))} in {files[0].parent} has no label.")
    reject_measurements(files[0], title, labels, config.task)
    labels = _apply_class_names((root if root.is_dir() else root.parent) / "classnames.txt", labels)
    return build_split(images, labels, origin, ids)


def _apply_class_names(file: Path, labels: list[str]) -> list[str]:
    """Replace class indices by the lines of classnames.txt, if there is such a file."""
    if not (file.is_file() and all(map(str.isdecimal, labels))):
        return labels
    names = [normalize_class_name(line) for line in file.read_bytes().strip().splitlines()]
    if (max_index := max(map(int, labels))) >= len(names):
        raise UserError(f"{file} has {len(names)} names, but the shards have class {max_index}.")
    # ImageNet has two classes called "missile", which must not merge.
    counts = Counter(names)
    names = [f"{name} ({n})" if counts[name] > 1 else name for n, name in enumerate(names)]
    return [names[int(label)] for label in labels]


def _pack_shards(files: Sequence[Path], directory: Path) -> None:
    fields = []

    def iterate_images() -> Iterator[tuple[str, bytes]]:
        for file in files:
            for key, members in _iterate_samples(file):
                # Of KEY.jpg and KEY.mask.png, the image has the single suffix.
                suffixes = [suffix for suffix in members if is_image(f".{suffix}")]
                suffixes = [suffix for suffix in suffixes if "." not in suffix] or suffixes
                if len(suffixes) != 1:
                    names = [f"{key}.{suffix}" for suffix in members]
                    raise UserError(
                        f"{file}: the WebDataset sample {format_names(names)} has {len(suffixes)} "
                        f"images instead of 1. {describe_formats(names) or ''}".strip()
                    )
                fields.append(_parse_fields(file, key, members))
                yield f"{key}.{suffixes[0]}", members[suffixes[0]]

    write_pack(directory, iterate_images())
    if not fields:
        raise UserError(f"The shards like {files[0]} hold no samples.")
    (directory / "fields.json").write_text(json.dumps(fields))


def _iterate_samples(file: Path) -> Iterator[tuple[str, dict[str, bytes]]]:
    """Yield each key with its members' contents by suffix. A sample's members are adjacent."""

    def split_name(name: str) -> tuple[str, str]:
        directory, base_name = os.path.split(name.removeprefix("./"))
        stem, _, suffix = base_name.partition(".")
        return os.path.join(directory, stem), suffix.lower()

    limit = SizeLimit(file)
    with open_tar(file) as archive:
        members = (
            m for m in archive if m.isfile() and not is_ignored_name(os.path.basename(m.name))
        )
        for key, group in itertools.groupby(members, lambda member: split_name(member.name)[0]):
            contents = {}
            for member in group:
                limit.add(member.size)
                if (suffix := split_name(member.name)[1]) in contents:
                    raise UserError(f"Cannot unpack {file}: two members collide at {member.name}.")
                contents[suffix] = stream.read() if (stream := archive.extractfile(member)) else b""
            yield key, contents


def _parse_fields(file: Path, key: str, members: dict[str, bytes]) -> dict[str, Any]:
    """Return a sample's short text members by suffix, and the short values in its JSON member."""
    fields: dict[str, Any] = {}
    for suffix, data in members.items():
        if suffix == "json":
            try:
                fields = dict(json.loads(data)) | fields
            except (ValueError, TypeError) as error:
                raise UserError(f"{file}: {key}.json is not a JSON object: {error}") from None
        elif len(data) <= _MAX_FIELD_LENGTH and not is_image(f".{suffix}"):
            fields[suffix] = normalize_class_name(data)
    return {name: value for name, value in fields.items() if len(str(value)) <= _MAX_FIELD_LENGTH}
