"""Checking every image of a dataset for faults that would affect a run or its metrics."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from vgg_lab.data.images import Images
from vgg_lab.data.reading import UnreadableImageError
from vgg_lab.data.splits.dataset_splits import DataSplits
from vgg_lab.data.workers import map_batches

Finding = list[str]  # a row of problems.csv: kind, path and detail


@dataclass
class AuditReport:
    """The findings of an audit. `problems` must be fixed, and `notes` are informational."""

    min_dimensions: list[int] = field(default_factory=list)
    problems: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)


def audit_dataset(dataset: DataSplits, workers: int | None = None) -> AuditReport:
    """Find unreadable images, blank images, duplicates and shared groups in the source's splits."""
    report, splits = AuditReport(), list(map(dataset.get_original, dataset.source_splits))
    for split in splits:
        for file, error in split.boxes.annotation_errors if split.boxes else ():
            report.notes.append(["flawed box", file, f"{file}: {error}"])
    rows = np.array([(i, row) for i, split in enumerate(splits) for row in range(len(split))])
    check = functools.partial(_check_images, [split.images for split in splits])
    for results in map_batches(check, rows, 64, workers, "Reading"):
        report.min_dimensions += [result for result in results if isinstance(result, int)]
        report.problems += [result for result in results if isinstance(result, list)]
    for finding in itertools.chain(_find_duplicates(dataset), _find_shared_groups(dataset)):
        is_leak = finding[0].endswith("across splits") and not dataset.source.is_benchmark
        (report.problems if is_leak else report.notes).append(finding)
    return report


def _find_duplicates(dataset: DataSplits) -> Iterator[Finding]:
    clusters = dataset.get_duplicate_index(*dataset.source_splits).clusters
    all_ids = np.concatenate([part.related_ids for part in clusters.values()])
    unique_ids, counts = np.unique(all_ids, return_counts=True)
    members = defaultdict(list)
    for name, part in clusters.items():
        split, digests = dataset.get_original(name), dataset.get_fingerprints(name).digests
        for row in np.flatnonzero(np.isin(part.related_ids, unique_ids[counts > 1])).tolist():
            label = split.format_label(row)
            member = split.images.get_path(row), name, label, digests[row], part.ids[row]
            members[part.related_ids[row]].append(member)
    for cluster in members.values():
        paths, names, labels, member_digests, ids = zip(*cluster, strict=True)
        kind = "duplicate" if len(set(member_digests)) == 1 else "near-copy"
        kind = kind if len(set(ids)) == 1 else "altered version"
        scope = "across classes" if len(set(labels)) > 1 else "within a split"
        detail = " = ".join(f"{path} ({name}, {label})" for path, name, label, *_ in cluster)
        yield [f"{kind} {'across splits' if len(set(names)) > 1 else scope}", paths[-1], detail]


def _find_shared_groups(dataset: DataSplits) -> Iterator[Finding]:
    occurrences = defaultdict(list)
    for name in dataset.source_splits:
        split = dataset.get_original(name)
        if split.groups is not None:
            columns = np.unique(split.groups, return_index=True, return_counts=True)
            for group, row, count in zip(*(column.tolist() for column in columns), strict=True):
                occurrences[group].append((f"{count:,} in {name}", split.images.get_path(row)))
    for group, parts in occurrences.items():
        if group and len(parts) > 1:
            counts, paths = zip(*parts, strict=True)
            detail = f"images of {group.decode(errors='backslashreplace')}: {', '.join(counts)}"
            yield ["group across splits", paths[-1], detail]


def _check_images(collections: list[Images], rows: np.ndarray) -> list[int | Finding]:
    return [_check_image(collections[split_index], row) for split_index, row in rows]


def _check_image(images: Images, index: int) -> int | Finding:
    """Return the image's smaller dimension, or a finding if it is unreadable or blank."""
    path = images.get_path(index)
    try:
        image = images.read(index)
    except UnreadableImageError as error:
        return ["unreadable", path, str(error)]
    if np.ptp(np.reshape(image.getextrema(), (-1, 2)), axis=1).max() <= 2:
        return ["blank", path, f"{path} is all one colour"]
    return min(image.size)
