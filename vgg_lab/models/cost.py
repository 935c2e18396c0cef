"""Parameter, operation and memory counts, computed from a layer plan."""

import math
from collections.abc import Collection
from typing import Any

from vgg_lab.models.spec import Layer
from vgg_lab.utils.errors import UserError


def check_memory(
    layers: Collection[Layer], batch_size: int, available_bytes: int, is_frozen: bool = False
) -> None:
    """Reject a model that cannot be trained in this many bytes. The estimate is a lower bound."""
    # Weights, gradients and one optimizer buffer; and the maps kept for the backward pass, in bf16.
    weight_bytes = sum(layer.parameters * (4 if is_frozen else 12) for layer in layers)
    stored_layers = [layer for layer in layers if layer.kind != "activation" and not is_frozen]
    activation_bytes = 2 * batch_size * sum(math.prod(layer.shape) for layer in stored_layers)
    if weight_bytes + activation_bytes <= available_bytes:
        return
    largest = max(layers, key=lambda layer: layer.parameters)
    hint = (
        f"{largest.name} alone has {largest.parameters:,} parameters. Lower model.width or "
        "model.hidden, add pools (M), or use model.pool=avg."
        if weight_bytes > activation_bytes
        else "Raise trainer.accumulate_grad_batches, or lower data.batch_size or data.image_size."
    )
    raise UserError(
        f"This model needs at least {weight_bytes / 1e9:,.1f} GB of memory for its weights and "
        f"{activation_bytes / 1e9:,.1f} GB for {batch_size} images at a time, but a device has "
        f"{available_bytes / 1e9:,.1f} GB. {hint}"
    )


def build_summary_rows(layers: Collection[Layer]) -> list[list[str]]:
    """Return a header, and a row for each layer."""
    rows = [["layer", "output", "parameters", "multiply-adds", "receptive field"]]
    for layer in layers:
        counts = [
            f"{count:,}" if count else "" for count in (layer.parameters, layer.multiply_adds)
        ]
        shape = "x".join(map(str, layer.shape))
        rows.append([layer.name, shape, *counts, str(layer.receptive_field)])
    return rows


def sum_costs(layers: Collection[Layer]) -> dict[str, int]:
    """Return the parameters, the multiply-adds for one image, and the bytes in fp32."""
    parameters = sum(layer.parameters for layer in layers)
    statistic_count = sum(layer.parameters for layer in layers if layer.kind == "norm")
    return {
        "parameters": parameters,
        "multiply_adds": sum(layer.multiply_adds for layer in layers),
        "bytes": 4 * (parameters + statistic_count),
    }


def compute_model_costs(model: Any) -> dict[str, int]:
    """Return the `sum_costs` of a built model, whether it has a layer list or not."""
    if hasattr(model, "plan"):
        return sum_costs(model.plan.values())
    return {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "multiply_adds": model.multiply_adds,
        "bytes": sum(tensor.nbytes for tensor in model.state_dict().values()),
    }
