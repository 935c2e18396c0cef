"""Selecting the table column that identifies each image's patient, lesion, product or track."""

import re
from collections.abc import Iterable, Mapping

import numpy as np

from vgg_lab.data.datasets.labels import normalize_number, tokenize_name
from vgg_lab.data.split import normalize_class_name
from vgg_lab.utils.errors import UserError, format_names

# Entities that may have several images.
ENTITY_TOKENS = frozenset(
    """patient subject participant person individual donor case lesion nodule study series exam
    visit slide wsi specimen sample biopsy animal mouse plant leaf tree product item sku serial
    object track tracklet video clip sequence seq scene session burst identity writer signer
    driver group mrn pid""".split()
)
_ID_TOKENS = frozenset("id ids uid uuid guid identifier barcode".split())
_QUALIFIERS = _ID_TOKENS | set("no nr num number code key name index idx instance hash".split())
# IDs of labels and of bookkeeping, which do not identify an image's subject.
_IGNORED_TOKENS = frozenset(
    """class label category target species taxon genus type shape color colour annotator
    annotation labeler rater reader reviewer license project fold split""".split()
)
# IDs of the equipment or location, which count only if nothing identifies the entity itself.
_SITE_TOKENS = frozenset(
    """site hospital center centre clinic institution scanner camera device machine sensor source
    dataset batch view doctor operator""".split()
)
_MISSING_VALUES = frozenset(["", "-", "?", "-1", "na", "n/a", "nan", "none", "null", "unknown"])
_FLAG_VALUES = frozenset([b"", b"0", b"1", b"true", b"false", b"yes", b"no"])
MIN_UNNAMED_GROUPS = 10  # fewer values under a title such as source_id may be a category


def is_id_title(title: str) -> bool:
    """Return whether a column title such as "Patient ID", "lesion" or "herd_id" denotes an ID."""
    tokens = _tokenize_title(title)
    return not tokens & _IGNORED_TOKENS and (bool(tokens & _ID_TOKENS) or _is_entity_title(title))


def is_flag_column(title: str, cells: Iterable[str]) -> bool:
    """Return whether a column such as "person" or "Nodule" marks a label, and holds no IDs."""
    return not _tokenize_title(title) & _ID_TOKENS and all(
        value.lower().removesuffix(b".0") in _FLAG_VALUES for value in encode_ids(set(cells))
    )


def encode_ids(values: Iterable[object]) -> np.ndarray:
    """Return IDs as bytes, with one spelling for each number and b"" for a missing value."""
    texts = (
        normalize_class_name(value if isinstance(value, bytes) else str(value)) for value in values
    )
    ids = ("" if text.lower() in _MISSING_VALUES else normalize_number(text) for text in texts)
    return np.array([text.encode(errors="surrogateescape") for text in ids], dtype=np.bytes_)


def has_repeats(ids: np.ndarray) -> bool:
    """Return whether any ID belongs to more than one image."""
    return len(np.unique(ids[ids != b""])) < int(np.count_nonzero(ids != b""))


def count_groups_per_class(ids: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean number of IDs in the classes that have any. At 1, IDs only restate labels."""
    has_id = ids != b""
    return _count_pairs(labels[has_id], ids[has_id]) / max(1, len(np.unique(labels[has_id])))


def select_group_column(
    columns: Mapping[str, np.ndarray], labels: np.ndarray, origin: object
) -> str | None:
    """Return the title of the ID column to group by, or None if no ID repeats.

    Raises:
        UserError: If several columns qualify and none contains the others' groups, or if the
            only one may be a category.
    """
    candidates = {
        title: ids
        for title, ids in columns.items()
        if has_repeats(ids)
        and count_groups_per_class(ids, labels) > 1
        and (_tokenize_title(title) & _ID_TOKENS or not set(np.char.lower(ids)) <= _FLAG_VALUES)
    }
    titles = [title for title in candidates if not _tokenize_title(title) & _SITE_TOKENS]
    titles = titles or list(candidates)
    if not titles:
        return None
    counts = {title: len(set(candidates[title].tolist()) - {b""}) for title in candidates}
    for title in sorted(titles, key=counts.__getitem__):
        has_many_groups = len(titles) == 1 and counts[title] >= MIN_UNNAMED_GROUPS
        contains_all = all(_contains_groups(columns[title], columns[other]) for other in titles)
        if (_is_entity_title(title) or has_many_groups) and contains_all:
            return title
    summary = format_names([f"{title} ({count:,} values)" for title, count in counts.items()])
    raise UserError(
        f"{origin}: cannot determine which images must stay in one split. These ID columns have "
        f"repeated values: {summary}. Set data.group_column to one of them, or to none."
    )


def _tokenize_title(title: str) -> set[str]:
    tokens = set(tokenize_name(title))
    for token in list(tokens):  # "patientid"
        stem = re.sub("u?id$", "", token)
        if stem != token and stem in ENTITY_TOKENS | _SITE_TOKENS | _IGNORED_TOKENS:
            tokens = tokens - {token} | {stem, "id"}
    return tokens


def _is_entity_title(title: str) -> bool:
    """Return True for "patient" and "anon_patient_id", and False for "patient age"."""
    tokens = _tokenize_title(title)
    is_id = bool(tokens & _ID_TOKENS) or tokens <= ENTITY_TOKENS | _QUALIFIERS
    return is_id and bool(tokens & ENTITY_TOKENS)


def _contains_groups(outer_ids: np.ndarray, inner_ids: np.ndarray) -> bool:
    """Return whether each inner group of several images lies within one outer group."""
    _, inner_codes, sizes = np.unique(inner_ids, return_inverse=True, return_counts=True)
    is_grouped = (inner_ids != b"") & (sizes[inner_codes] > 1)
    codes, ids = inner_codes[is_grouped], outer_ids[is_grouped]
    return b"" not in ids and _count_pairs(codes, ids) == len(np.unique(codes))


def _count_pairs(codes: np.ndarray, ids: np.ndarray) -> int:
    return len(np.unique(codes * len(ids) + np.unique(ids, return_inverse=True)[1]))
