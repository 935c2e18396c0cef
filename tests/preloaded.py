"""Imports and caches of the fork server, from which each test's command is forked.

It must run no torch operation, because torch's thread pools do not survive a fork.
"""

import functools
import gc
import importlib
import pkgutil

from hydra._internal.hydra import Hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from lightning.fabric.utilities import registry
from PIL import Image

import vgg_lab
from tests.support import TINY
from vgg_lab.config.commands import SCHEMAS
from vgg_lab.config.composition import compose
from vgg_lab.visualization.curves import plot_learning_curves
from vgg_lab.visualization.figures import render_figure

SLOW_MODULES = (
    "tests.support vgg_lab.cli.main sklearn.datasets torch._dynamo timm onnxscript torch.onnx"
)
SLOW_MODULES += " scipy.optimize scipy.stats scipy.io sklearn.svm torch.utils.tensorboard networkx"
SLOW_MODULES += " fsspec.implementations.local sympy.tensor sympy.combinatorics torch.export._trace"
SLOW_MODULES += " torch._export.serde.serialize onnxscript.function_libs.torch_lib.ops"
SLOW_MODULES += " torch.onnx._internal.exporter._compat torch._functorch.aot_autograd"
PACKAGE_MODULES = [module.name for module in pkgutil.walk_packages(vgg_lab.__path__, "vgg_lab.")]
# Entry points are excluded, because runpy warns about a module that is already imported.
for name in [*SLOW_MODULES.split(), *(name for name in PACKAGE_MODULES if name.count(".") > 1)]:
    importlib.import_module(name)
for schema in SCHEMAS.values():
    schema.model_rebuild()
compose("train")
Image.init()
# ANTLR builds its tables as it parses.
OverridesParser.create().parse_overrides([*TINY, "+a.b={c:d.e,f:0.5}", "g='h/i'", "j=null,true"])
render_figure(plot_learning_curves({"warm": [{"val/loss": [(0, 1)]}]}))

# Hydra composes each config a second time only to read `hydra.mode`, which no test sets.
Hydra.get_mode = lambda *args, **kwargs: None
# Lightning reads every installed package's entry points for each Trainer.
registry.entry_points = functools.cache(registry.entry_points)
registry._load_external_callbacks("lightning.pytorch.callbacks_factory")
gc.freeze()  # Otherwise each child's garbage collector triggers copy-on-write of these objects.
