"""ImageNet's classes: WordNet IDs and readable names."""

import functools
from collections.abc import Sequence
from pathlib import Path


@functools.cache
def load_imagenet_classes() -> dict[str, str]:
    """Return the class names by WordNet ID, in the order of the class index."""
    lines = Path(__file__).with_name("imagenet_classes.txt").read_text().splitlines()
    return {line[:9]: line[10:] for line in lines if not line.startswith("#")}


def resolve_wordnet_ids(class_names: Sequence[str]) -> list[str]:
    """Return `class_names` with ImageNet's WordNet IDs replaced by their names."""
    return [load_imagenet_classes().get(name, name) for name in class_names]
