"""`build_model` and `load_model` as the package exports them, with `model.predict` enabled."""

import functools
from collections.abc import Callable

from vgg_lab.checkpoints import loading
from vgg_lab.models import factory
from vgg_lab.models.vgg import VGG
from vgg_lab.tasks.inference import attach_predictor


def _wrap_with_predictor[**P](build: Callable[P, VGG]) -> Callable[P, VGG]:
    @functools.wraps(build)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> VGG:
        return attach_predictor(build(*args, **kwargs))

    wrapper.__module__ = __name__  # where pickle looks it up
    return wrapper


build_model = _wrap_with_predictor(factory.build_model)
load_model = _wrap_with_predictor(loading.load_model)
