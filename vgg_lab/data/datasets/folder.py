"""`data=folder`: detecting the layout of a user's dataset."""

import functools
import itertools
import logging
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from vgg_lab.data.datasets import LazySplits, archives, arrays, parquet, split_lists, webdataset
from vgg_lab.data.datasets.auxiliary_files import (
    IMAGE_DIRECTORIES,
    TABLE_SUFFIXES,
    find_auxiliary_files,
    find_parent_files,
    is_metadata_directory,
    is_table_name,
)
from vgg_lab.data.datasets.groups import assign_groups, join_metadata
from vgg_lab.data.datasets.labels import (
    DETECTION_HINT,
    LayoutConfig,
    find_split_name,
    is_unlabeled_name,
    normalize_number,
    skip_unlabeled_test,
    strip_split_name,
)
from vgg_lab.data.datasets.list_files import TEXT_SUFFIXES, is_partition_name, parse_roles
from vgg_lab.data.datasets.path_labels import are_class_names, read_class_tree, read_file_names
from vgg_lab.data.datasets.table import classify_table, has_label_conflict, has_pixels, read_table
from vgg_lab.data.datasets.table_files import ImageFinder, has_full_paths, has_image_names
from vgg_lab.data.datasets.targets import RawTarget, TaskInferredError, decode_targets
from vgg_lab.data.images import FileImages
from vgg_lab.data.io.formats import reject_unsupported_files
from vgg_lab.data.listing import has_images, list_entries, list_file_names, list_images
from vgg_lab.data.reading import SUFFIXES
from vgg_lab.data.split import SPLIT_NAMES, Split
from vgg_lab.utils.errors import UserError, format_names

log = logging.getLogger(__name__)

_SECONDARY_SUFFIXES = (".json", ".parquet")  # beside a text table, these only add ID columns
_SplitsAndTables = tuple[dict[str, Split], list[Path]]  # with the tables that were read for them


def find_splits(root: Path, config: LayoutConfig) -> LazySplits:
    """Return the splits of a directory, an archive, a table, a split list or an array file."""
    try:
        splits = _read_file(root, config) if root.is_file() else _read_directory(root, config)
    except TaskInferredError as error:
        if config.task is not None:
            raise
        log.info("%s So the task is %s.", error.reason, error.task)
        return find_splits(root, replace(config, task=error.task))
    if config.has_vector_targets:
        if not any(isinstance(split.class_names[0], RawTarget) for split in splits.values()):
            # As classes, directories that are named after a target are not mistaken for groups.
            assign_groups(splits, config, root)
            splits = decode_targets(splits, config.task)
            return {name: functools.partial(splits.__getitem__, name) for name in splits}
        return assign_groups(decode_targets(splits, config.task), config, root)
    # Numbered classes take train's spelling in every split: a table's 1 is the directory 00001.
    spellings: dict[str, str] = {}
    for _, split in sorted(splits.items(), key=lambda item: item[0] != "train"):
        names = split.class_names
        split.class_names = [spellings.setdefault(normalize_number(name), name) for name in names]
    return assign_groups(splits, config, root)


def _read_file(file: Path, config: LayoutConfig) -> dict[str, Split]:
    suffix = file.suffix.lower()
    if archives.is_archive(file):
        if webdataset.has_json_labels(file):
            return webdataset.read_splits(file, {"train": [file]}, config)
        return _read_directory(archives.extract_archive(file), config)
    if suffix == ".parquet" and parquet.has_image_bytes(file):
        return parquet.read_splits(file, config)
    if suffix == ".npz":
        return arrays.read_npz(file, config)
    if suffix in SUFFIXES:
        raise UserError(
            f"data.root={file} is one image. It must be a directory, a zip or tar file, "
            "a CSV or JSON table, a parquet file or an .npz file."
        )
    return _read_split_list(file, config) or _read_table_file(file, config)


def _read_table_file(file: Path, config: LayoutConfig) -> dict[str, Split]:
    """Return the splits of a label table, with the ID columns and split lists beside it."""
    reject_unsupported_files(file, [file.name])
    splits = read_table(file, config)
    if not isinstance(images := next(iter(splits.values())).images, FileImages):
        return splits
    # Only the table's images are indexed, because its directory may contain unrelated files.
    paths = [os.fsdecode(name) for split in splits.values() for name in split.images.names]
    finder = ImageFinder(images.root, list(dict.fromkeys(paths)))
    files = _find_related_files(file)
    if role := find_split_name(file.stem):  # the files of other splits may reuse its image names
        files = [other for other in files if find_split_name(other.stem) in (None, role)]
    splits = join_metadata(splits, files, finder, config)
    if role or not files or list(splits) != ["train"] or config.split_column == "none":
        return splits
    # Kaggle's test.csv names the images in test/, whose names may be those in train/.
    directories = {*list_entries(file.parent), *list_entries(images.root)}
    directory_splits = {find_split_name(directory.name) for directory in directories}
    existing_splits = [name for name in ("val", "test") if name in directory_splits]
    partition = split_lists.find_partition(files, finder, existing_splits, allow_missing=True)
    return split_lists.apply_partition(splits, partition) if partition else splits


def _find_related_files(table: Path) -> list[Path]:
    """Return the auxiliary files beside a table, or for meta/labels.csv, one level up too."""
    table = Path(os.path.abspath(table))
    files = find_auxiliary_files(table.parent, metadata_only=True)
    if is_metadata_directory(table.parent) or table.parent.name.lower() in IMAGE_DIRECTORIES:
        files += find_parent_files(table.parent)
    return [file for file in dict.fromkeys(files) if file != table]


def _read_split_list(file: Path, config: LayoutConfig) -> dict[str, Split] | None:
    """Return the partition of a split list such as labels/train2.txt, or None for a label table."""
    roles = parse_roles(file.stem)
    is_list = roles in (["train"], ["trainval"]) or is_partition_name(file) or file.suffix == ".mat"
    if not is_list or config.label_column or config.image_column or config.split_column:
        return None
    family = split_lists.find_sibling_lists(file)
    is_table = is_table_name(file) or (file.suffix in TEXT_SUFFIXES and len(family) == 1)
    is_table &= not (file.suffix in TEXT_SUFFIXES and is_partition_name(file))
    root = file.parent / Path(config.image_folder or "").expanduser()
    if not root.is_dir() or (is_table and has_pixels(file)):
        return None
    is_above_images = bool(config.image_folder) or has_images(root)
    is_table = is_table and (is_above_images or has_full_paths(file))
    if is_table and classify_table(file, ImageFinder(root), config) != "none":
        return None
    finder = ImageFinder(root if is_above_images else Path(os.path.normpath(root / "..")))
    if (partition := split_lists.find_partition(family, finder)) is None:
        return None
    files = find_auxiliary_files(finder.directory)
    splits = split_lists.read_partition(partition, finder, files, config)
    return join_metadata(splits, files, finder, config)


def _read_directory(root: Path, config: LayoutConfig) -> dict[str, Split]:
    if has_images(root):
        return _ImageDirectoryReader(root, config).read_splits()
    if parquet.find_shards(root):
        return parquet.read_splits(root, config)
    if shards := webdataset.find_shards(root):
        return webdataset.read_splits(root, shards, config)
    tables = filter(is_table_name, (root / name for name in list_file_names(root, TABLE_SUFFIXES)))
    if label_tables := [table for table in tables if config.image_folder or has_pixels(table)]:
        return _read_tables(root, label_tables, config)[0]
    return {"train": read_class_tree(root)}  # raises an error that lists the directory's contents


class _ImageDirectoryReader:
    """Reads a directory of image files. `in_split` means that it is within one split."""

    def __init__(self, root: Path, config: LayoutConfig, in_split: bool = False) -> None:
        _reject_detection_labels(root)
        self.root, self.config, self.in_split = root, config, in_split
        self.finder, self.subdirectories = ImageFinder(root), _list_image_directories(root)
        self.has_classes = are_class_names(self.subdirectories)
        self.split_paths = {} if in_split else _find_split_paths(root, self.subdirectories)

    def read_splits(self) -> dict[str, Split]:
        """Return the splits. If the layout defines none, all images are "train"."""
        root, config, finder = self.root, self.config, self.finder
        files, root_name = find_auxiliary_files(root), root.resolve().name
        # The parent of images/ is the same dataset, but any other parent may hold several.
        is_unsplit = not (self.in_split or self.split_paths or find_split_name(root_name))
        parent_files = find_parent_files(root) if is_unsplit else []
        if root_name.lower() in IMAGE_DIRECTORIES:
            files, parent_files = files + parent_files, []
        label_tables, list_tables = self._classify_tables(files)
        partition = None
        if not self.in_split and config.split_column != "none":
            lists = [file for file in files if file not in label_tables or file in list_tables]
            parent_lists = [f for f in parent_files if parse_roles(f.stem) or is_partition_name(f)]
            existing_splits = self.split_paths.keys() - {"train"}
            partition = split_lists.find_partition(lists, finder, existing_splits, parent_lists)
        if partition and "train" not in partition.paths and {*partition.files} <= {*label_tables}:
            # A single test.csv with labels is a label table, unless directories give the labels.
            partition = partition if self.has_classes or not partition.labels else None
        if partition:
            label_tables = [table for table in label_tables if table not in partition.files]
        if partition and not (label_tables or self.split_paths):
            config.reject_unused_keys(f"{root}, which has no label table", "label_pattern")
            splits = split_lists.read_partition(partition, finder, files, config)
        else:
            splits, used_tables = self._read_labels(label_tables)
            splits = split_lists.apply_partition(splits, partition) if partition else splits
            files = [file for file in files if file not in used_tables]
        return join_metadata(splits, files, finder, config)

    def _classify_tables(self, files: list[Path]) -> tuple[list[Path], list[Path]]:
        """Return the tables that may give labels, and the subset that may be split lists."""
        tables = [file for file in files if file.parent == self.root and is_table_name(file)]
        finder, directories = self.finder, self.subdirectories
        tables = [t for t in tables if not self.config.label_pattern and has_image_names(t, finder)]
        if not tables:
            return [], []
        if "train" in self.split_paths or len(directories) == 1:
            directories = _list_image_directories(self.split_paths.get("train", directories[0]))
        has_classes = are_class_names(directories)
        types = {table: classify_table(table, finder, self.config) for table in tables}
        roles = {table: find_split_name(table.stem) for table in tables}
        for table in tables if has_classes else ():
            if types[table] == "ids" and has_label_conflict(table, finder, directories):
                types[table] = "other"
        if has_classes or "labels" in types.values():
            tables = [t for t in tables if types[t] != "ids" or (not has_classes and roles[t])]
        unlabeled = [table for table in tables if types[table] == "none"]
        if self.config.split_column == "none" and has_classes:
            return [table for table in tables if table not in unlabeled], []
        has_train = any(roles[table] == "train" and table not in unlabeled for table in tables)
        # Without class directories, an unlabeled test.csv is Kaggle's and is not evaluated.
        if has_train and not (has_classes and not self.split_paths and unlabeled):
            return tables, []
        return tables, [table for table in tables if table in unlabeled or roles[table]]

    def _read_labels(self, tables: list[Path]) -> _SplitsAndTables:
        """Take the labels from `tables` or from the paths. If both give them, they must agree."""
        root, config = self.root, self.config
        if not tables:
            return self._read_split_paths() if self.split_paths else self._read_path_labels(), []
        if config.needs_table() or (not self.split_paths and len(self.subdirectories) < 2):
            return _read_tables(root, tables, config)
        if self.split_paths:
            by_class = {n: len(_list_image_directories(p)) > 1 for n, p in self.split_paths.items()}
            has_train = any(find_split_name(table.stem) == "train" for table in tables)
            if not by_class.get("train", True) or (has_train and not all(by_class.values())):
                return _read_tables(root, tables, config)
            names = format_names([table.name for table in tables])
            log.info("The labels of %s come from its directories, not from: %s", root, names)
            return self._read_split_paths(), []
        hint = "To take the labels from the directory names, add \"data.label_pattern='(.*?)/'\""
        try:
            splits, used_tables = _read_tables(root, tables, config)
        except TaskInferredError:
            raise
        except UserError as error:
            raise UserError(f"{error}\n{hint}") from None
        if not self.has_classes:
            return splits, used_tables
        if list(splits) != ["train"]:
            # A column without a title such as "label" may be a remark, unless directories match it.
            is_titled = classify_table(used_tables[0], self.finder, config) == "labels"
            if is_titled or len(used_tables) > 1 or _has_one_label_per_directory(splits):
                return splits, used_tables
        elif _get_labeled_paths(splits["train"]) <= _get_labeled_paths(
            split := read_class_tree(root)
        ):
            return {"train": split}, []
        raise UserError(
            f"The directories of {root} and {tables[0].name} give different labels. "
            f"To use the table, set data.root={tables[0]}\n{hint}"
        )

    def _read_split_paths(self) -> dict[str, Split]:
        skipped = [d.name for d in self.subdirectories if d not in self.split_paths.values()]
        if skipped := skipped + list_file_names(self.root, SUFFIXES):
            log.warning("Skipping what is in no split of %s: %s", self.root, format_names(skipped))
        splits = {}
        for name, path in self.split_paths.items():
            with skip_unlabeled_test(name, len(self.split_paths), path):
                reader = _ImageDirectoryReader(path, self.config, in_split=True)
                splits[name], *extra_splits = reader.read_splits().values()
                if extra_splits:
                    raise UserError(f"{path} is the {name} split, but a table in it defines more.")
        return splits

    def _read_path_labels(self) -> dict[str, Split]:
        root, config, directories = self.root, self.config, self.subdirectories
        has_top_level_images = bool(list_file_names(root, SUFFIXES))
        labeled = [directory for directory in directories if not is_unlabeled_name(directory.name)]
        if len(labeled) == 1 and not has_top_level_images and self._is_wrapper(labeled[0]):
            if skipped := [directory.name for directory in directories if directory != labeled[0]]:
                log.warning("Images in %s have no label and are skipped.", format_names(skipped))
            return _ImageDirectoryReader(labeled[0], config, self.in_split).read_splits()
        if config.split_column == "none":  # it has disabled the search for split lists
            config = replace(config, split_column=None)
        config.reject_unused_keys(f"{root}, which has no label table", "label_pattern")
        if config.label_pattern or (has_top_level_images and not directories):
            return {"train": read_file_names(root, config.label_pattern)}
        if image_directories := [d for d in directories if d.name.lower() in IMAGE_DIRECTORIES]:
            raise UserError(
                f"{root} contains {format_names([d.name for d in directories])}, which are not "
                f"classes. Set data.root to a label table, or to {image_directories[0]}"
            )
        return {"train": read_class_tree(root)}

    def _is_wrapper(self, directory: Path) -> bool:
        """Return whether the only subdirectory wraps the dataset, instead of being a class."""
        if directory.name.lower() in (*IMAGE_DIRECTORIES, directory.parent.name.lower()):
            return True
        if self.in_split or _list_image_directories(directory):
            return not self.in_split
        finder, files = ImageFinder(directory), find_auxiliary_files(directory)
        return any(is_table_name(file) and has_image_names(file, finder) for file in files)


def _list_image_directories(root: Path) -> list[Path]:
    return [directory for directory in list_entries(root) if has_images(directory)]


def _find_split_paths(root: Path, directories: list[Path]) -> dict[str, Path]:
    """Return each split's directory, such as train/ and valid/, or seg_train/ and seg_test/."""
    splits = {path: split for path in directories if (split := find_split_name(path.name))}
    if not splits:
        return {}
    affixes = {path: strip_split_name(path.name) for path in splits}
    affix_counts = Counter(affix for _, affix in {(splits[p], affixes[p]) for p in splits})
    common_affix = "" if "" in affix_counts else affix_counts.most_common(1)[0][0]
    splits = {path: split for path, split in splits.items() if affixes[path] == common_affix}
    is_nested = any(path.name.lower() in SPLIT_NAMES and list_entries(path) for path in splits)
    is_only_directory = len(directories) == 1 and not common_affix
    if not (is_nested or affix_counts[common_affix] > 1 or is_only_directory):
        return {}  # "train" is a class among "bus" and "car"
    for split, count in Counter(splits.values()).items():
        if count > 1:
            raise UserError(f"{root} has {count} {split} directories. Merge or move them.")
    return {split: path for path, split in splits.items()}


def _read_tables(root: Path, tables: list[Path], config: LayoutConfig) -> _SplitsAndTables:
    """Read one table for all splits, or one table per split."""
    tables = [table for table in tables if table.suffix not in _SECONDARY_SUFFIXES] or tables
    if len(tables) == 1:
        splits = read_table(tables[0], config)
    else:
        roles = {table: role for table in tables if (role := find_split_name(table.stem))}
        if len(set(roles.values())) < len(roles) or "train" not in roles.values():
            names = format_names([table.name for table in tables])
            raise UserError(f"{root} has several label tables: {names}. Set data.root to one.")
        splits = {}
        for table, role in roles.items():
            with skip_unlabeled_test(role, len(roles), table):
                table_splits = read_table(table, config, role)
                if repeated := table_splits.keys() & splits.keys():
                    raise UserError(f"{root} has two {min(repeated)} tables. Set data.root to one.")
                splits |= table_splits
        if skipped := [table.name for table in tables if table not in roles]:
            log.warning("Skipping tables in %s that name no split: %s", root, format_names(skipped))
        tables = list(roles)
    if (count := len(list_images(root).paths) - sum(map(len, splits.values()))) > 0:
        log.warning("%s images in %s have no label in a table and are skipped.", count, root)
    return splits, tables


def _has_one_label_per_directory(splits: dict[str, Split]) -> bool:
    pairs = {
        (path.split(b"/")[0], split.class_names[label])
        for split in splits.values()
        for path, label in zip(split.images.names.tolist(), split.labels, strict=True)
    }
    return len(pairs) == len(dict(pairs)) == len({label for _, label in pairs})


def _get_labeled_paths(split: Split) -> set[tuple[str, str]]:
    """Return the (path, class name) pair of each image."""
    names = [normalize_number(name) for name in split.class_names]
    return {
        (split.images.get_path(index), names[label]) for index, label in enumerate(split.labels)
    }


def _has_yolo_rows(file: Path) -> bool:
    """Return whether a file starts with a class and coordinates. labels/ may hold split lists."""
    with file.open("rb") as stream:
        return re.match(rb"\s*\d+( +[01]?\.?\d+(e-\d+)?){4}", stream.read(200)) is not None


def _reject_detection_labels(root: Path) -> None:
    for name, patterns in {
        "YOLO": ["labels/*.txt", "labels/train*/*.txt"] if (root / "images").is_dir() else [],
        "COCO": ["*.coco.json", "annotations/instances*.json"],
        "Pascal VOC": ["Annotations/*.xml"] if (root / "JPEGImages").is_dir() else [],
    }.items():
        for pattern in patterns:
            for file in itertools.islice(root.glob(pattern), 100):
                if name != "YOLO" or _has_yolo_rows(file):
                    raise UserError(f"{root} has {name} detection labels: {file}. {DETECTION_HINT}")
