"""The feature extractors of the `features` command, and its incremental .npy writer."""

from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from vgg_lab.data.transforms.resize import to_float_batch
from vgg_lab.evaluation.dense import compute_score_map
from vgg_lab.evaluation.protocols import TestProtocol, get_eval_transform, run_views
from vgg_lab.models.base import ImageModel
from vgg_lab.models.vgg import VGG, require_vgg
from vgg_lab.models.wrapper import ModuleWrapper
from vgg_lab.utils.errors import UserError


def find_feature_layer(model: VGG) -> str:
    """Return the name of the layer whose output is the last layer's input."""
    return [name for name in model.get_layer_names() if model.plan[name].kind != "dropout"][-2]


class LayerExtractor:
    """Extracts the outputs of `layers` under the evaluation transform, optionally pooled.

    If `layers` is empty, it extracts the last layer's input, which works for any model.
    """

    def __init__(self, model: ImageModel, layers: Sequence[str], pool: str) -> None:
        self.model, self.pool, self.prepare = model, pool, get_eval_transform(model)
        self.names = ["features"]
        if layers or isinstance(model, VGG):
            vgg = require_vgg(model, "layers=")
            names = [vgg.get_layer(name, "layers").name for name in layers]
            self.names = list(dict.fromkeys(names)) or [find_feature_layer(vgg)]

    def __call__(self, views: Sequence[Any], device: torch.device) -> dict[str, Tensor]:
        images = to_float_batch(torch.stack(list(views)).to(device))
        if isinstance(self.model, ModuleWrapper):
            with self.model.capture_last_features() as captured:
                self.model(images)
            if not captured:
                name = self.model.get_last_layer_name()
                raise UserError(f"The last layer, {name}, never runs, so it has no input features.")
            features = {"features": captured[-1]}
        else:
            features = require_vgg(self.model, "features").taps(images, self.names)
        return {name: self._apply_pooling(values.float()) for name, values in features.items()}

    def _apply_pooling(self, values: Tensor) -> Tensor:
        if values.ndim != 4 or self.pool == "none":
            return values
        return values.mean((2, 3)) if self.pool == "avg" else values.amax((2, 3))


class DescriptorExtractor:
    """The paper's Appendix B: dense features, averaged over positions and flips, L2-normalized."""

    def __init__(self, model: VGG, fusion: str, scales: int | Sequence[int] | None) -> None:
        self.model, self.fusion, self.names = model, fusion, ["descriptor"]
        self.protocol = TestProtocol.from_config("dense", scales, model.preprocessing)
        self.prepare: Callable[[Image.Image], Any] = self.protocol.prepare

    def __call__(self, views: Sequence[Any], device: torch.device) -> dict[str, Tensor]:
        layer = find_feature_layer(self.model)

        def compute_pooled_features(images: Tensor) -> Tensor:
            return compute_score_map(self.model, images, layer).float().mean((2, 3))

        shape = len(views), len(self.protocol.scales), -1
        inputs = chain.from_iterable(map(self.protocol.expand_flips, chain.from_iterable(views)))
        by_scale = run_views(compute_pooled_features, inputs, device).unflatten(0, shape).mean(2)
        fused = by_scale.mean(1) if self.fusion == "average" else by_scale.flatten(1)
        return {"descriptor": functional.normalize(fused)}


def append_rows(file: Path, rows: np.ndarray, row_count: int) -> None:
    """Append to a .npy file of `row_count` rows. NumPy pads the header, so its length is fixed."""
    shape = row_count + len(rows), *rows.shape[1:]
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    with file.open("r+b" if row_count else "wb") as stream:
        if not row_count:
            np.lib.format.write_array_header_1_0(stream, header)
        stream.seek(0, 2)
        stream.write(rows.astype("<f4").tobytes())
        stream.seek(0)
        np.lib.format.write_array_header_1_0(stream, header)
