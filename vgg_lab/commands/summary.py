"""Print a model's layers and costs. This needs no data, and no torch for a plain layer list."""

import logging
from pathlib import Path

from vgg_lab.config.commands import SummaryConfig
from vgg_lab.config.train import LayerListConfig
from vgg_lab.data.datasets import get_source
from vgg_lab.models.cost import build_summary_rows, compute_model_costs, sum_costs
from vgg_lab.models.plan import plan_layers
from vgg_lab.models.safe_import import find_user_modules, register_trusted_modules
from vgg_lab.models.spec import Architecture
from vgg_lab.runs.tables import format_table
from vgg_lab.utils.errors import UserError

log = logging.getLogger(__name__)


def run(config: SummaryConfig) -> None:
    model = config.model
    if isinstance(model, LayerListConfig) and model.layers is None:
        raise UserError("This recipe takes its layers from weights=. Name them with model=vgg16.")
    source = get_source(config.data.source)
    preprocessing = source.get_preprocessing(config.data.image_size)
    size, class_count = preprocessing.size, config.classes or source.class_count or 10
    register_trusted_modules(find_user_modules(config.model_dump()["model"]))
    if not isinstance(model, LayerListConfig):
        from vgg_lab.models.wrapper import build_module_wrapper

        if config.picture:
            raise UserError("picture= needs VGG's named layers, which this model does not have.")
        wrapper = build_module_wrapper(model, preprocessing, [""] * class_count, False)
        costs = compute_model_costs(wrapper)
    else:
        layers = plan_layers(Architecture(**model.get_architecture_kwargs()), size, class_count)
        costs = sum_costs(layers)
        log.info("%s\n", format_table(build_summary_rows(layers)))
        options = f"{model.activation}, dropout {model.dropout}, {model.init} initialisation"
        log.info("layers         %s", options)
    log.info("input          3x%dx%d, %d classes", *preprocessing.shape, class_count)
    log.info(f"parameters     {costs['parameters']:,}")
    log.info(f"multiply-adds  {costs['multiply_adds']:,} ({costs['multiply_adds'] / 1e9:.2f} G)")
    log.info(f"size on disk   {costs['bytes'] / 2**20:,.1f} MiB in fp32")
    if config.picture:
        from vgg_lab.visualization.architecture import draw_architecture
        from vgg_lab.visualization.canvas import can_write_figure, save_png

        if not can_write_figure(Path(config.picture)):
            raise UserError(f"{config.picture} exists and is not from vgg-lab. Choose a new name.")
        title = "{parameters:,} parameters, {multiply_adds:,} multiply-adds".format(**costs)
        log.info("Drew %s", save_png(draw_architecture(layers, title), Path(config.picture)))
