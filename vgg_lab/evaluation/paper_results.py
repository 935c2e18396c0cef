"""The paper's ImageNet validation errors (Simonyan and Zisserman, 2015, tables 3 to 5)."""

from collections.abc import Sequence

from vgg_lab.models.factory import get_model_config
from vgg_lab.models.spec import Architecture

_THREE_SCALES = (256, 384, 512)
# Top-1 and top-5 error in percent. Beyond Q = 256, the paper's models were trained with jitter.
_ERRORS: dict[tuple[str, tuple[int, ...]], dict[str, tuple[float, float]]] = {
    ("dense", (256,)): {
        "vgg11": (29.6, 10.4),
        "vgg11_lrn": (29.7, 10.5),
        "vgg13": (28.7, 9.9),
        "vgg16_1x1": (28.1, 9.4),
        "vgg16": (27.0, 8.8),
        "vgg19": (27.3, 9.0),
    },
    ("dense", (384,)): {"vgg16_1x1": (27.3, 8.8), "vgg16": (25.6, 8.1), "vgg19": (25.5, 8.0)},
    ("dense", _THREE_SCALES): {
        "vgg16_1x1": (26.3, 8.2),
        "vgg16": (24.8, 7.5),
        "vgg19": (24.8, 7.5),
    },
    ("both", _THREE_SCALES): {
        "vgg16": (24.4, 7.2),
        "vgg19": (24.4, 7.1),
        "vgg16+vgg19": (23.7, 6.8),
    },
}


def get_paper_metrics(
    architectures: Sequence[Architecture], protocol: str, scales: Sequence[int]
) -> dict[str, float] | None:
    """Return the paper's accuracies for these models under this protocol, if it gives any."""
    for names, (top1, top5) in _ERRORS.get((protocol, tuple(sorted(scales))), {}).items():
        published = {_build_architecture(name) for name in names.split("+")}
        if published == set(architectures) and len(published) == len(architectures):
            return {"top1": round(1 - top1 / 100, 3), "top5": round(1 - top5 / 100, 3)}
    return None


def _build_architecture(name: str) -> Architecture:
    return Architecture(
        **{key: value for key, value in get_model_config(name).items() if key != "init"}
    )
