"""The data sources. Each maps a root path to splits that are loaded on demand."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from vgg_lab.data.datasets import archives
from vgg_lab.data.datasets.labels import LayoutConfig
from vgg_lab.data.split import Split
from vgg_lab.models.preprocessing import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    Preprocessing,
    get_default_resize,
)
from vgg_lab.utils.errors import UserError, require_choice
from vgg_lab.utils.sizes import Size, get_short_side, normalize_size

LazySplits = dict[str, Callable[[], Split]]


@dataclass(frozen=True)
class Source:
    """The static properties of a data source. Its module defines `find_splits(root)`."""

    name: str
    image_size: int
    class_count: int | None = None  # None if the user's files determine it
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    is_variable_size: bool = True  # image files of any size, which are cropped with a margin
    module: str | None = None  # a shared module, whose `find_splits` also takes `name`

    @property
    def is_benchmark(self) -> bool:
        """Return whether this is a benchmark, whose splits and pixels are used unchanged."""
        return self.class_count is not None

    def get_preprocessing(
        self, size: Size | None = None, resize: int | None = None
    ) -> Preprocessing:
        """Return the default preprocessing. `size` defaults to `image_size`."""
        size = normalize_size(self.image_size if size is None else size)
        if resize is None:
            resize = get_default_resize(size) if self.is_variable_size else get_short_side(size)
        return Preprocessing(size, resize, self.mean, self.std)

    def find_splits(
        self, root: str | Path | None, config: LayoutConfig | None = None
    ) -> LazySplits:
        """Return the predefined splits. A zip or tar file is read like the directory in it."""
        config = config or LayoutConfig()
        if self.name != "folder":
            used_keys = ["group_pattern"] if self.name == "boxes" else []
            config.reject_other_keys(f"data={self.name}", *used_keys)
        path = None if root is None else Path(root).expanduser()
        if self.is_variable_size:
            if path is None:
                raise UserError(f"data={self.name} needs data.root=PATH, the path of the images.")
            if not path.exists():
                raise UserError(f"data.root: {path} does not exist.")
            if self.name != "folder" and archives.is_archive(path):
                path = archives.extract_archive(path)
        module = importlib.import_module(f"{__name__}.{self.module or self.name}")
        takes_config = self.name in ("folder", "boxes")
        arguments = [config] if takes_config else [self.name] if self.module else []
        return module.find_splits(path, *arguments)


_array_source = functools.partial(Source, is_variable_size=False)
_torchvision_source = functools.partial(_array_source, module="torchvision_sets")
SOURCES = {
    source.name: source
    for source in (
        _array_source("cifar10", 32, 10, (0.4914, 0.4822, 0.4465), (0.247, 0.243, 0.262)),
        _torchvision_source("cifar100", 32, 100, (0.507, 0.487, 0.441), (0.267, 0.256, 0.276)),
        _torchvision_source("mnist", 32, 10, (0.131,) * 3, (0.308,) * 3),
        _torchvision_source("fashion_mnist", 32, 10, (0.286,) * 3, (0.353,) * 3),
        _torchvision_source("svhn", 32, 10, (0.438, 0.444, 0.473), (0.198, 0.201, 0.197)),
        _array_source("digits", 32, 10, (0.305,) * 3, (0.376,) * 3),
        Source("imagenet", 224, 1000),
        Source("folder", 96),
        Source("boxes", 224),
        _array_source("dataset", 224),
    )
}


def get_source(name: str | None) -> Source:
    """Return the source that `data=name` selects."""
    require_choice("data.source", name, SOURCES)
    return SOURCES[str(name)]
